//! A recorded card's processes and MIG instances.

use anyhow::{Context, Result, bail};

use super::LENGTH;
use super::tree::Node;
use crate::scenario::{Instance, Profile, SLICES, Style, Workload};

fn instance_name(id: u64, compute_id: u64) -> String {
    format!("{id}-{compute_id}")
}

/// A workload for each process, named `gpuN-PID`, and whether their memory is known.
pub fn workloads(card: &Node, gpu: usize) -> Result<(Vec<Workload>, bool)> {
    let mut workloads = Vec::new();
    let (mut id, mut compute_id, mut has_memory) = (None, None, true);
    // The text has no node for a process, so only the order tells what belongs together.
    for node in card.get("processes")?.descendants() {
        match (node.name.as_str(), workloads.last_mut()) {
            ("gpu_instance_id", _) => id = node.number()?,
            ("compute_instance_id", _) => compute_id = node.number()?,
            ("pid" | "process_id", _) => workloads.push(Workload {
                name: format!("gpu{gpu}-{}", node.text),
                gpus: vec![gpu],
                instance: id
                    .zip(compute_id)
                    .map(|(id, compute_id)| instance_name(id, compute_id)),
                already_running: true,
                duration: LENGTH,
                memory_mib: 0,
                ..Workload::default()
            }),
            ("type", Some(workload)) => {
                workload.style = match node.text.as_str() {
                    "C" => Style::Cuda,
                    "G" => Style::Graphics,
                    "C+G" => Style::CudaAndGraphics,
                    other => bail!("a process's type is {other:?}"),
                }
            }
            ("used_memory" | "used_gpu_memory", Some(workload)) => {
                has_memory &= !node.is_absent();
                workload.memory_mib = node.number()?.unwrap_or(0);
            }
            _ => {}
        }
    }
    Ok((workloads, has_memory))
}

pub fn instances(card: &Node, workloads: &[Workload]) -> Result<Vec<Instance>> {
    let instance = |device: &Node| {
        let id = device.required("gpu_instance_id")?;
        let compute_id = device.required("compute_instance_id")?;
        let name = instance_name(id, compute_id);
        let memory = device.get("fb_memory_usage|shared_fb_memory_usage")?;
        let total = memory.required("total")?;
        let inside = workloads
            .iter()
            .filter(|workload| workload.instance.as_ref() == Some(&name));
        let explained = inside.map(|workload| workload.memory_mib).sum();
        // The profile isn't printed. An instance has a copy engine for each slice.
        let slices = device
            .required("device_attributes/shared/copy_engine_count")?
            .min(SLICES.into());
        Ok(Instance {
            profile: Profile::try_from(format!("{slices}g.{}gb", total.div_ceil(1024)))?,
            id: id as u32,
            compute_id: compute_id as u32,
            slot: device.required("index")? as u32,
            from: None,
            until: None,
            memory_mib: Some(total),
            overhead_mib: memory
                .required("used")?
                .checked_sub(explained)
                .context("processes have more than is used")?,
            name,
        })
    };
    card.find("mig_devices")
        .unwrap_or(card)
        .all("mig_device")
        .map(instance)
        .collect()
}
