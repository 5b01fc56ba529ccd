//! Podman for one user, without systemd or a network.

use std::{fs, os::unix::net::UnixStream, path::Path, process::Command};

use gpuledger_rig::{setup::command::Checked, vm::image};

use crate::shell::{ALICE, Daemon, ROOT, User, write};

pub const IMAGE: &str = "localhost/trainer";
pub const TAG: &str = "v1";
const LAYER: &str = "/tmp/layer.tar";
/// What systemd would delegate to her.
const DELEGATED: &str = "/user.slice/user-1000.slice/user@1000.service";

const CONTAINERS_CONF: &str = r#"
[containers]
netns = "none"
log_driver = "k8s-file"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
"#;

pub struct Engine(User);

impl Engine {
    pub fn rootful() -> Self {
        write("/etc/containers/containers.conf", CONTAINERS_CONF);
        image::write_layer(Path::new(LAYER));
        Self(ROOT).with_image()
    }

    /// Needs [`rootful`](Self::rootful) first.
    pub fn rootless() -> Self {
        ALICE.add();
        ROOT.run(&format!(
            "echo alice:100000:65536 | tee /etc/subuid /etc/subgid
            mkdir -p -m 700 /run/user/1000
            chmod 755 /run/user
            chmod 1777 /var/tmp
            mount --make-rshared /
            cd /sys/fs/cgroup
            mkdir -p .{DELEGATED}/app.slice .{DELEGATED}/libpod_parent
            for parent in . user.slice user.slice/user-1000.slice .{DELEGATED}; do
                echo +memory +pids >$parent/cgroup.subtree_control
            done
            chown -R 1000:1000 /run/user/1000 .{DELEGATED}"
        ));
        // A user can only move processes within her own subtree, so hers must start there.
        let procs = format!("/sys/fs/cgroup{DELEGATED}/app.slice/cgroup.procs");
        fs::write(procs, std::process::id().to_string()).unwrap();
        Self(ALICE).with_image()
    }

    fn with_image(self) -> Self {
        self.run(&format!("podman import --quiet {LAYER} {IMAGE}:{TAG}"));
        self
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.command(script).read().unwrap()
    }

    /// Returns the container's id.
    pub fn start(&self, options: &str, command: &str) -> String {
        let parent = match self.0.id {
            0 => String::new(),
            _ => format!("--cgroup-parent={DELEGATED}/libpod_parent"),
        };
        self.run(&format!(
            "podman run --detach --pull=never {parent} {options} {IMAGE}:{TAG} {command}"
        ))
    }

    pub fn serve(&self) -> Daemon {
        let socket = self.socket();
        let script = format!(
            "mkdir -p $(dirname {socket}); exec podman system service --time=0 unix://{socket}"
        );
        let name = format!("podman-{}", self.0.name);
        Daemon::start(&name, self.command(&script), || {
            UnixStream::connect(&socket).is_ok()
        })
    }

    pub fn socket(&self) -> String {
        match self.0.id {
            0 => "/run/podman/podman.sock".into(),
            id => format!("/run/user/{id}/podman/podman.sock"),
        }
    }

    fn command(&self, script: &str) -> Command {
        let mut command = self.0.command(script);
        if self.0.id != 0 {
            command.env("XDG_RUNTIME_DIR", format!("/run/user/{}", self.0.id));
        }
        command
    }
}
