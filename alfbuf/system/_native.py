"""Python finds this file only if the extension module with the same name has not been built.

import-linter also needs the file, because it sees no extension modules.
"""

raise ImportError("alfbuf's C core is not built for this Python: install alfbuf with pip")
