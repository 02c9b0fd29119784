"""Reads whether a rank's NCCL uses the node's InfiniBand, RoCE or EFA."""
