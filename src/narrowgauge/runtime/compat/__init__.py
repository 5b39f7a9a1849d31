"""The one home of the private and version-dependent names of torch and Triton.

Importing any of it never fails for lack of such a name. What needed the name is lost, with one warning.
`tests/runtime/test_compat.py` keeps these names out of the rest of the source.
"""
