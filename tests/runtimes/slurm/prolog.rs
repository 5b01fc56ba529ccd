//! The prolog and epilog alone, in a mount namespace with a `/run` of the test's own.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Command,
    time::{Duration, Instant, SystemTime},
};

use gpuledger_rig::workspace_root;
use tempfile::TempDir;

const PROLOG: &str = "prolog_slurmd";
const EPILOG: &str = "epilog_slurmd";

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        for name in ["run", "bin"] {
            fs::create_dir(root.path().join(name)).unwrap();
        }
        Self(root)
    }

    fn with_squeue(body: &str) -> Self {
        let node = Self::new();
        let squeue = node.0.path().join("bin/squeue");
        fs::write(&squeue, format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(squeue, Permissions::from_mode(0o755)).unwrap();
        node
    }

    /// Requires success, as slurmd does.
    #[track_caller]
    fn run(&self, context: &str, job: &str, variables: &[(&str, &str)]) {
        let enter = r#"script=$(cat "$0") && mount -n --bind bin /usr/local/bin &&
            mount -n --bind run /run && exec /bin/sh -c "$script""#;
        let output = Command::new("unshare")
            .args(["--mount", "/bin/sh", "-c", enter])
            .arg(workspace_root().join("deploy/slurm/gpuledger-job"))
            .current_dir(&self.0)
            .env_clear()
            .envs([("SLURM_SCRIPT_CONTEXT", context), ("SLURM_JOB_ID", job)])
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("run/gpuledger/slurm").join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("")).unwrap();
        let mut names: Vec<_> = entries
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    fn age(&self, name: &str, minutes: u64) {
        let then = SystemTime::now() - Duration::from_secs(60 * minutes);
        let file = File::open(self.path(name)).unwrap();
        file.set_modified(then).unwrap();
    }
}

#[test]
fn only_listed_variables_are_written_and_just_as_they_are() {
    let node = Node::new();
    let account = "a b\nSLURM_JOB_UID=0 $(echo x) '\" * %s \\0";
    let variables = [
        ("SLURM_JOB_ACCOUNT", account),
        ("SLURM_JOB_GPUS", ""),
        ("SLURM_JOB_COMMENT", "private"),
    ];
    node.run(PROLOG, "7", &variables);
    assert_eq!(node.names(), ["7"]);
    assert_eq!(
        node.read("7"),
        format!("SLURM_JOB_ID=7\0SLURM_JOB_ACCOUNT={account}\0SLURM_JOB_GPUS=\0")
    );
    let mode = fs::metadata(node.path("7")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
}

#[test]
fn a_record_is_kept_for_ten_minutes_from_the_jobs_end() {
    let node = Node::new();
    for job in ["1", "2", "3", "4"] {
        node.run(PROLOG, job, &[]);
        node.age(job, 600);
    }
    node.run(EPILOG, "1", &[]);
    node.run(EPILOG, "2", &[]);
    node.age("1.ended", 12);
    node.age("2.ended", 9);
    node.run(EPILOG, "3", &[]);
    assert_eq!(node.names(), ["2.ended", "3.ended", "4"]);
    assert_eq!(node.read("3.ended"), "SLURM_JOB_ID=3\0");
}

#[test]
fn a_requeued_job_is_no_longer_ended() {
    let node = Node::new();
    for context in [PROLOG, EPILOG, PROLOG] {
        node.run(context, "7", &[]);
    }
    assert_eq!(node.names(), ["7"]);
}

#[test]
fn nothing_drains_the_node() {
    let node = Node::new();
    let directory = node.0.path().join("run/gpuledger");
    for (context, job) in [
        (EPILOG, "7"),
        (PROLOG, ""),
        (PROLOG, "../7"),
        ("prolog_slurmctld", "7"),
    ] {
        node.run(context, job, &[]);
        assert!(!directory.exists(), "{context} {job}");
    }
    fs::write(directory, "not a directory").unwrap();
    node.run(PROLOG, "7", &[]);
    node.run(EPILOG, "7", &[]);
}

#[test]
fn only_an_old_slurm_is_asked_for_the_account() {
    let node = Node::with_squeue(r"printf '17 other\n7 vision\n8 (null)\n'");
    let has_account = |job, variables: &[_]| {
        node.run(PROLOG, job, variables);
        node.read(job).contains("ACCOUNT")
    };
    let gpu = ("SLURM_JOB_GPUS", "0");
    assert!(!has_account("7", &[gpu, ("SLURM_JOB_NUM_NODES", "1")]));
    assert!(!has_account("7", &[]));
    assert!(!has_account("8", &[gpu]));
    assert!(has_account("7", &[gpu]));
    assert!(node.read("7").contains("\0SLURM_JOB_ACCOUNT=vision\0"));
}

#[test]
fn a_silent_controller_costs_only_the_account() {
    let node = Node::with_squeue("touch asked; exec sleep 60");
    let start = Instant::now();
    node.run(PROLOG, "7", &[("SLURM_JOB_GPUS", "0")]);
    assert!(start.elapsed() < Duration::from_secs(30));
    assert!(node.0.path().join("asked").exists());
    assert_eq!(node.read("7"), "SLURM_JOB_ID=7\0SLURM_JOB_GPUS=0\0");
}
