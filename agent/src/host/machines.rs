//! Virtual machines that have a whole card or a vGPU. Each is a process with a VFIO file open.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use gpuledger_ebpf::FileId;

use super::{errand::Errand, option_of, pci::Pci};
use crate::{
    clock,
    driver::file_id,
    nvml::Guest,
    observation::{
        Absence, Answer, Fact, Gpu, Grant, Holder, MILLION, Mode, Moment, PciAddress, Reading,
        Scheduler, Uuid,
    },
    processes,
};

const SEARCH_PERIOD: Duration = Duration::from_millis(900);
/// A slower search is taken up by a later poll.
const SEARCH_WAIT: Duration = Duration::from_millis(30);
/// Reading all processes' open files is costly. In between, only those this new are looked at.
const FULL_SEARCH_PERIOD: Duration = Duration::from_secs(20);
const MAX_MACHINES: usize = 1024;
/// Above every real pid.
const NOBODY: u32 = u32::MAX;

pub struct Machines {
    vfio: PathBuf,
    /// Started once a machine is missed.
    search: Option<Errand<Vec<Machine>>>,
    searched: Option<Moment>,
    running: Vec<Machine>,
    passed_through: Vec<PciAddress>,
    /// By card and vGPU, from this list and the one before: a guest's last work comes after it.
    guests: BTreeMap<Uuid, [BTreeMap<u32, u32>; 2]>,
}

struct Machine {
    pid: u32,
    /// The argument of `-uuid`, by which NVIDIA's vGPU manager names it too.
    id: Option<String>,
    /// Each with its link under `/proc`.
    files: Vec<(FileId, PathBuf)>,
}

/// The host can't read the UUID of a card that its driver does not have.
fn name(card: PciAddress) -> Uuid {
    format!("PCI-{card}").into()
}

impl Machines {
    pub fn new(host_root: &Path) -> Self {
        Self {
            vfio: host_root.join("dev/vfio"),
            search: None,
            searched: None,
            running: Vec::new(),
            passed_through: Vec::new(),
            guests: BTreeMap::new(),
        }
    }

    /// The cards that are passed through, each with a reading that knows only who holds it.
    pub fn poll(&mut self, pci: &Pci, now: Moment) -> Vec<Fact> {
        let before = std::mem::replace(&mut self.passed_through, pci.passed_through());
        let gone = before
            .iter()
            .filter(|card| !self.passed_through.contains(card));
        let mut facts: Vec<Fact> = gone.map(|&card| Fact::GpuGone(name(card))).collect();
        let mut answer = Answer::empty(Scheduler::Passthrough, now);
        for card in self.passed_through.clone() {
            if !before.contains(&card) {
                let gpu = Gpu {
                    uuid: name(card),
                    pci: Some(card),
                    model: pci.model(card),
                    ..Gpu::default()
                };
                facts.push(Fact::Gpu(gpu));
            }
            let files = pci
                .vfio_files(card)
                .filter_map(|file| fs::metadata(self.vfio.join(file)).ok());
            let files: BTreeSet<_> = files.map(|metadata| file_id(&metadata)).collect();
            let pid = self.find(now, |machine| {
                machine
                    .files
                    .iter()
                    .any(|file| files.contains(&file.0) && is_open(file))
            });
            answer
                .grants
                .extend(pid.and_then(processes::look_up).map(|found| Grant {
                    workload: found.identity.workload.clone(),
                    gpu: name(card),
                    instance: None,
                    millionths: MILLION,
                }));
            let holders = pid.map(|pid| Holder {
                pid,
                ..Holder::default()
            });
            let reading = Reading {
                holders: Some(Ok(holders.into_iter().collect())),
                ..Reading::absent(Mode::Passthrough, Absence::Passthrough)
            };
            facts.push(Fact::Reading {
                uuid: name(card),
                reading: Box::new(reading),
            });
        }
        if !facts.is_empty() {
            facts.push(Fact::Assigned(Box::new(answer)));
        }
        facts
    }

    pub fn follow_guests(&mut self, card: Uuid, guests: &[Guest], now: Moment) {
        let is_known = |guest: &Guest| {
            self.guests
                .get(&card)
                .is_some_and(|[latest, _]| latest.contains_key(&guest.vgpu))
        };
        if !guests.iter().all(is_known) {
            self.searched = None;
        }
        let pids = guests.iter().map(|Guest { vgpu, machine_id }| {
            let is_it = |machine: &Machine| {
                machine.id.as_ref() == Some(machine_id) && machine.files.iter().any(is_open)
            };
            (*vgpu, self.find(now, is_it).unwrap_or(NOBODY))
        });
        let pids = pids.collect();
        let [latest, earlier] = self.guests.entry(card).or_default();
        *earlier = std::mem::replace(latest, pids);
    }

    /// Puts each virtual machine's pid in the place of its vGPU's id.
    pub fn name_guests(&self, card: &Uuid, reading: &mut Reading) {
        let lists = self.guests.get(card);
        let pid = |vgpu: u32| {
            lists
                .into_iter()
                .flatten()
                .find_map(|pids| pids.get(&vgpu).copied())
                .unwrap_or(NOBODY)
        };
        for holder in reading.holders.iter_mut().flatten().flatten() {
            holder.pid = pid(holder.pid);
        }
        for row in reading.rows.iter_mut().flatten() {
            row.pid = pid(row.pid);
        }
    }

    fn find(&mut self, now: Moment, is_wanted: impl Fn(&Machine) -> bool) -> Option<u32> {
        let among = |running: &[Machine]| {
            running
                .iter()
                .find(|machine| is_wanted(machine))
                .map(|machine| machine.pid)
        };
        among(&self.running).or_else(|| {
            if self.search.is_none() {
                self.search = Errand::start("machines", searcher());
            }
            let search = self.search.as_ref()?;
            let mut found = search.answer(Duration::ZERO);
            if self.searched.is_none_or(|at| now - at >= SEARCH_PERIOD) {
                self.searched = Some(now);
                search.ask();
                found = search.answer(SEARCH_WAIT).or(found);
            }
            self.running = found?;
            among(&self.running)
        })
    }
}

/// A command line is read under the process's memory lock, which qemu holds as it pins its memory.
fn searcher() -> impl FnMut() -> Vec<Machine> {
    let (mut old, mut searched_all) = (BTreeSet::new(), None);
    let mut seen = BTreeSet::new();
    move || {
        let pids: BTreeSet<u32> = processes::pids().collect();
        let is_full = searched_all.is_none_or(|at| clock::now() - at >= FULL_SEARCH_PERIOD);
        if is_full {
            searched_all = Some(clock::now());
            old = std::mem::replace(&mut seen, pids.clone());
        }
        let wanted = pids.iter().filter(|pid| is_full || !old.contains(*pid));
        let machines: Vec<_> = wanted
            .copied()
            .filter_map(machine)
            .take(MAX_MACHINES)
            .collect();
        old.retain(|pid| machines.iter().all(|machine| machine.pid != *pid));
        machines
    }
}

fn is_open((id, link): &(FileId, PathBuf)) -> bool {
    fs::read_link(link).is_ok_and(|target| is_vfio(&target))
        && fs::metadata(link).is_ok_and(|metadata| file_id(&metadata) == *id)
}

fn is_vfio(path: &Path) -> bool {
    path.parent().is_some_and(|directory| directory.ends_with("dev/vfio") || directory.ends_with("dev/vfio/devices"))
        // Anyone may open this one, and it gives no device.
        && !path.ends_with("vfio")
}

fn machine(pid: u32) -> Option<Machine> {
    let files: Vec<_> = processes::open_files(pid, is_vfio).collect();
    if files.is_empty() {
        return None;
    }
    Some(Machine {
        pid,
        id: option_of(pid, "-uuid").map(|id| id.to_ascii_lowercase()),
        files,
    })
}
