"""Reads CSV files, Parquet files and folders of them, for the command line and for vocabulary files.

`samples` is the command line's way in, and `values` a vocabulary's. Text files need pyarrow only once `cells` converts
their columns.
"""
