//! The shipped binary beside real runtimes and schedulers, each in a virtual machine.
//!
//! `vm::Software` puts their programs in the guest, `vm::image` gives an image's files, and
//! `gpuledger-sim hold` uses a simulated GPU from a container or a job.

mod containerd;
mod daemon;
mod exports;
mod grpc;
mod kubelet;
mod node;
mod podman;
mod shell;
mod slurm;
mod watch;
