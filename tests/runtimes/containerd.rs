//! A real containerd.
