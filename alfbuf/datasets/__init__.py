"""Importing and exporting datasets in the formats of other projects.

`importing.py` and `exporting.py` have the public functions, and `convert.py` the command
``alfbuf convert``. The work on each format is done in `importers` and `exporters`. What both
directions know of a format is in `lerobot_format.py` and `minari_format.py`.
"""
