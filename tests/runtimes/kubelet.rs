//! A real kubelet.
