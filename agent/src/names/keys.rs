//! The attributes that are set in one place and read in another.

pub const SERVICE: &str = "service.name";
pub const NAMESPACE: &str = "k8s.namespace.name";
pub const POD: &str = "k8s.pod.name";
pub const POD_CONTAINER: &str = "k8s.container.name";
pub const CONTAINER: &str = "container.name";
pub const IMAGE: &str = "container.image.name";
pub const VM: &str = "vm.name";
pub const SLURM_JOB: &str = "slurm.job.id";
pub const ACCOUNT: &str = "slurm.account";
pub const USER_ID: &str = "user.id";
pub const USER: &str = "user.name";
pub const TEAM: &str = "gpuledger.team";
pub const JOB: &str = "gpuledger.job.id";
