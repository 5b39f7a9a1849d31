"""Casts to the microscaled formats: MXFP8, MXFP4 and NVFP4."""
