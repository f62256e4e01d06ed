"""The three stored formats: the state_dict, the file and the folder. See docs/formats.md.

No other package knows how a buffer is laid out when it is stored.

- The state_dict is in `state_dict`. `model_state` and `in_place` fit it to the code around a model.
- The file is written by `file` and read by `file_reader`. Both follow `file_layout`.
- The folder is opened by `folder`, through its `manifest`, its `blocks` and their `mapping`.
  `durability` explains how it survives a power cut, and `recovery` and `repair` clean up after one.
- `read_only` opens a file or a folder without copying its rows.
- `migrations` reads the older versions of all three.
"""
