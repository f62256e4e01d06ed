"""All that is particular to an operating system: memory, the lock, waiting, files and CUDA.

- Memory: memory.py and available.py.
- Locks and waiting: lock.py and semaphore.py, over the C module that _native.pyi describes. There
  are two back ends for them, linux.py and portable.py, and choice.py picks one.
- Files: files.py, which is posix_files.py or windows_files.py.
- Processes: processes.py, signals.py, ranks.py, and for forks, forking.py and forks.py.
- CUDA: gpu.py, streams.py and captures.py.
"""
