"""Python finds this file only if the extension module of its name is not built.

import-linter, which sees no extension modules, also needs it.
"""

raise ImportError("alfbuf's C core is not built for this Python: install alfbuf with pip")
