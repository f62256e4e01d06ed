"""The native engine on a GPU: kernels over the headers of rows/, and their launches."""
