//! A Slurm cluster of one node, with three simulated cards.

use std::{fs, path::Path};

use gpuledger_rig::built;
use gpuledger_sim::{GpuNames, Simulation};
use gpuledger_tests::agent::wait_for;

use crate::shell::{ALICE, Daemon, ROOT, write};

const SLURM_CONF: &str = "\
ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
BatchStartTimeout=120
ReturnToService=2
GresTypes=gpu
NodeName=guest NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:3
PartitionName=debug Nodes=guest Default=yes
PartitionName=train Nodes=guest
";

const PROLOG_CONF: &str = "\
Prolog=/etc/slurm/gpuledger-job
Epilog=/etc/slurm/gpuledger-job
PrologFlags=Alloc
";

/// Holds the first card that the kernel lets it open, or else `$CARD`, until the file `$1` exists.
const TRAIN: &str = r#"#!/bin/sh
for minor in ${CARD:-0 1 2}; do
    if (: <"/dev/nvidia$minor") 2>/dev/null; then
        echo "minor $minor"
        exec gpuledger-sim hold --gpu "$minor" --busy 0.3 --until "$1"
    fi
done
"#;

#[derive(Clone, Copy)]
pub struct Setup {
    pub has_prolog: bool,
    /// Whether a job can open only the cards that it was given.
    pub constrains_devices: bool,
}

pub struct Cluster {
    daemons: Vec<Daemon>,
    _munge: Daemon,
    /// In Slurm's order.
    pub gpus: Vec<GpuNames>,
}

impl Cluster {
    pub fn install(mut gpus: Vec<GpuNames>) -> Self {
        // Neither the minor number nor the PCI order gives any card's place.
        gpus.sort_by_key(|gpu| 3 - gpu.index - gpu.minor);
        let line = |gpu: &GpuNames| format!("Name=gpu File=/dev/nvidia{}\n", gpu.minor);
        write(
            "/etc/slurm/gres.conf",
            &String::from_iter(gpus.iter().map(line)),
        );
        write(
            "/etc/slurm/gpuledger-job",
            include_str!("../../../deploy/slurm/gpuledger-job"),
        );
        write("/usr/local/bin/train", TRAIN);
        fs::copy(built::sim(), "/usr/local/bin/gpuledger-sim").unwrap();
        ALICE.add();
        // With no address but 127.0.0.1, getaddrinfo takes a machine to have no IPv4.
        ROOT.run(
            "ip address add 127.0.0.2/8 dev lo
            echo 127.0.0.1 guest >>/etc/hosts
            chmod 755 /etc/slurm/gpuledger-job /usr/local/bin/train
            mkdir -p /etc/munge /run/munge /var/lib/munge /var/spool/slurmctld /var/spool/slurmd
            [ ! -e /sys/fs/cgroup/cgroup.procs ] || mkdir /sys/fs/cgroup/system.slice
            for name in slurmctld slurmd slurmstepd; do ln -s $name-wlm /usr/sbin/$name; done
            mungekey --create",
        );
        let munge = Daemon::start("munged", ROOT.command("exec munged --foreground"), || {
            Path::new("/run/munge/munge.socket.2").exists()
        });
        Self {
            daemons: Vec::new(),
            _munge: munge,
            gpus,
        }
    }

    /// Has slurmd look for the cards too. It then sorts them, whatever `gres.conf` says.
    pub fn autodetect(&mut self, simulation: &Simulation) {
        ROOT.run(&format!(
            "mount --bind {}/proc/driver /proc/driver
            mount -t tmpfs pci /sys/bus/pci/drivers
            ln -s {}/sys/bus/pci/drivers/nvidia /sys/bus/pci/drivers
            sed -i '1i AutoDetect=nvidia' /etc/slurm/gres.conf",
            simulation.driver_root().display(),
            simulation.host_root().display()
        ));
        self.gpus.sort_by_key(|gpu| gpu.minor);
    }

    /// Job ids go on from where they were.
    pub fn restart(&mut self, setup: Setup) {
        self.daemons.clear();
        let prolog = if setup.has_prolog { PROLOG_CONF } else { "" };
        write("/etc/slurm/slurm.conf", &format!("{SLURM_CONF}{prolog}"));
        let constrain = if setup.constrains_devices {
            "yes"
        } else {
            "no"
        };
        write(
            "/etc/slurm/cgroup.conf",
            &format!("IgnoreSystemd=yes\nConstrainDevices={constrain}\n"),
        );
        for (name, answers) in [
            ("slurmctld", "scontrol ping"),
            ("slurmd", "scontrol show slurmd"),
        ] {
            let command = ROOT.command(&format!("exec {name} -D"));
            let is_ready = || ROOT.command(answers).output().unwrap().status.success();
            self.daemons
                .insert(0, Daemon::start(name, command, is_ready));
        }
    }

    /// Submits `script` as an ordinary user, and returns the job's id.
    pub fn submit(&self, options: &str, script: &str) -> String {
        ALICE.run(&format!(
            "sbatch --parsable --output=%j.out {options} <<'END'\n#!/bin/sh\n{script}\nEND"
        ))
    }

    /// Waits until `count` runs of `train` in the job have held a card, and returns that card.
    pub fn held_by(&self, job: &str, count: usize) -> &GpuNames {
        let output = wait_for(&format!("job {job} to hold a card"), || {
            let output = fs::read_to_string(format!("{}/{job}.out", ALICE.home)).ok()?;
            (output.matches("holding").count() >= count).then_some(output)
        });
        let is_named = |gpu: &&GpuNames| output.contains(&format!("minor {}", gpu.minor));
        let named: Vec<_> = self.gpus.iter().filter(is_named).collect();
        assert_eq!(named.len(), 1, "{output}");
        named[0]
    }

    /// Waits until all jobs and their epilogs have ended.
    pub fn drain(&self) {
        wait_for("the jobs to end", || {
            ROOT.run("squeue --noheader").is_empty().then_some(())
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = ALICE.command("tail *.out").status();
        }
    }
}
