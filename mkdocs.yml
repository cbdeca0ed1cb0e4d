site_name: embedkit
strict: true
use_directory_urls: false  # so that the built pages also open from a folder
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
plugins: [search]
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
  !/source/.github/
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Installing: installing.md
  - Describe a model:
      - guide.md
      - raw-values.md
      - columns.md
      - pytorch.md
  - Train and recommend:
      - training.md
      - recommending.md
  - Serve:
      - formats.md
      - serving.md
      - live.md
      - cli.md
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
