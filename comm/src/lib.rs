//! Tensors between ranks over threads, TCP and NCCL, with a deadline on every wait.
