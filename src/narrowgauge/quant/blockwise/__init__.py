"""Casts to the blockwise FP8 formats, whose blocks are 128 long and whose scales are float32."""
