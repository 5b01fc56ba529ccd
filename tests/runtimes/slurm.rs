//! A real slurmd.
