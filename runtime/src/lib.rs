//! Runs a pipeline plan on a rank: stages, gradients, optimizer and checkpoints.
