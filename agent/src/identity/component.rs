//! Recognises the names that runtimes and schedulers give to one component of a cgroup path.
//! Only whole components match: `crio-conmon-ID` and `ID-HEX.service` are not containers.

use super::SlurmJob;

const RUNTIME_PREFIXES: [&str; 8] = [
    "",
    "cri-containerd-",
    "containerd-",
    "crio-",
    "docker-",
    "libpod-",
    "libpod-payload-",
    "nerdctl-",
];

pub fn is_number(text: &str) -> bool {
    (1..=20).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn container_id<'a>(above: &[&str], part: &'a str) -> Option<&'a str> {
    if let Some(name) = part.strip_prefix("lxc.payload.") {
        return (!name.is_empty()).then_some(name);
    }
    if matches!(above.last(), Some(&"lxc" | &"lxc.payload")) {
        return Some(part);
    }
    // A runtime that expects systemd, under a cgroupfs driver, writes `SLICE:RUNTIME:ID`.
    let name = match part.split(':').collect::<Vec<_>>()[..] {
        [slice, runtime, id] if slice.ends_with(".slice") && !runtime.ends_with("conmon") => id,
        _ => part.strip_suffix(".scope").unwrap_or(part),
    };
    RUNTIME_PREFIXES
        .iter()
        .filter_map(|prefix| name.strip_prefix(prefix))
        .find(|id| is_hex(id, 64))
}

/// From `podUID` or `…-podUID.slice`. A static pod has a hash of 32 digits for a uid.
pub fn pod_uid(part: &str) -> Option<String> {
    let name = part.split(':').next()?;
    let last = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit('-').next()?,
        None => name,
    };
    let uid = last.strip_prefix("pod")?.replace('_', "-");
    let groups: Vec<&str> = uid.split('-').collect();
    let is_uuid = groups.len() == 5
        && groups
            .iter()
            .zip([8, 4, 4, 4, 12])
            .all(|(group, digits)| is_hex(group, digits));
    (is_uuid || is_hex(&uid, 32)).then_some(uid)
}

pub fn slurm_job(above: &[&str], part: &str) -> Option<SlurmJob> {
    let under_slurm = match above {
        [.., scope] if scope.ends_with("slurmstepd.scope") => true,
        [.., root, user] => {
            root.starts_with("slurm") && user.strip_prefix("uid_").is_some_and(is_number)
        }
        _ => false,
    };
    if !under_slurm {
        return None;
    }
    if let Some(id) = part.strip_prefix("job_") {
        return is_number(id).then(|| SlurmJob::Id(id.to_owned()));
    }
    let is_crockford =
        |byte: u8| matches!(byte, b'0'..=b'9' | b'A'..=b'Z') && !b"ILOU".contains(&byte);
    let digits = part.strip_prefix('s')?;
    (digits.len() == 13 && digits.bytes().all(is_crockford))
        .then(|| SlurmJob::Sluid(part.to_owned()))
}

pub fn slurm_step(part: &str) -> Option<&str> {
    part.strip_prefix("step_")
        .filter(|step| is_number(step) || matches!(*step, "batch" | "extern" | "interactive"))
}

/// From libvirt's `machine-qemu\x2dN\x2dNAME.scope` or `qemu-N-NAME.libvirt-qemu`.
pub fn vm_name(part: &str) -> Option<String> {
    let machine = match part.strip_suffix(".libvirt-qemu") {
        Some(machine) => machine.to_owned(),
        None => unescape(part.strip_prefix("machine-")?.strip_suffix(".scope")?),
    };
    let numbered = machine.strip_prefix("qemu-")?;
    let name = match numbered.split_once('-') {
        Some((number, name)) if is_number(number) => name,
        // Old libvirt has no number.
        _ => numbered,
    };
    (!name.is_empty()).then(|| name.to_owned())
}

pub fn is_unit(part: &str) -> bool {
    [".service", ".scope"]
        .iter()
        .filter_map(|suffix| part.strip_suffix(suffix))
        .any(|name| !name.is_empty())
}

/// Undoes systemd's `\xNN`.
pub fn unescape(name: &str) -> String {
    let mut pieces = name.split("\\x");
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let escape = piece
            .split_at_checked(2)
            .filter(|(digits, _)| is_hex(digits, 2));
        match escape.and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            None => bytes.extend(b"\\x".iter().chain(piece.as_bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
