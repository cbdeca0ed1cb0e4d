# Zensical's settings. docs/gather_site.py fills docs_dir.
site_name: embedkit
docs_dir: build/manual
use_directory_urls: false  # so that the built pages also open from a folder
theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - installing.md
      - implicit-lightfm.md
      - pytorch.md
  - Train and serve:
      - models.md
      - serving.md
      - cli.md
  - A model of your own:
      - guide.md
      - raw-values.md
      - columns.md
      - training.md
      - recommending.md
      - live.md
      - formats.md
      - recipes.md
  - Grow:
      - sharding.md
      - distributed.md
      - cuda.md
      - plugins.md
  - Reference:
      - performance.md
      - api.md
      - changelog.md
      - architecture.md
