"""How an operation gets launched. It knows nothing of number formats or of MoE."""
