//! Access to the probes' maps, where aya's own falls short.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use aya::{
    Ebpf,
    maps::{HashMap, IterableMap, Map, MapData},
};
use bytemuck::Pod;

/// Lends aya the proof that bytemuck has checked.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: bytemuck's `Pod` promises no padding and that any bytes are valid, as aya requires.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

pub type Table<K, V> = HashMap<MapData, Plain<K>, Plain<V>>;

pub fn take<T: TryFrom<Map>>(ebpf: &mut Ebpf, name: &str) -> T {
    let map = ebpf.take_map(name).and_then(|map| map.try_into().ok());
    map.expect("the embedded object has this map, with these sizes")
}

/// Visits every entry, with one system call for hundreds of them instead of two for each.
pub fn for_each<K: Pod, V: Pod>(
    table: &Table<K, V>,
    mut visit: impl FnMut(K, V),
) -> io::Result<()> {
    const BPF_MAP_LOOKUP_BATCH: libc::c_int = 24;
    const BATCH: usize = 512;

    /// `bpf_attr.batch`.
    #[repr(C)]
    struct Request {
        resume_from: u64,
        resume_to: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
        flags: [u64; 2],
    }

    let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
    let mut position = 0u64;
    let position = &raw mut position as u64;
    let mut resume_from = 0;
    loop {
        let mut request = Request {
            resume_from,
            resume_to: position,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH as u32,
            map: table.map().fd().as_fd().as_raw_fd().cast_unsigned(),
            flags: [0; 2],
        };
        // SAFETY: aya checked the map's key and value sizes against K and V, both buffers hold
        // `count` of them, and a hash map's position is four bytes.
        let result = unsafe {
            libc::syscall(
                libc::SYS_bpf,
                BPF_MAP_LOOKUP_BATCH,
                &raw mut request,
                size_of::<Request>(),
            )
        };
        let is_last = result < 0;
        let error = io::Error::last_os_error();
        if is_last && error.kind() != io::ErrorKind::NotFound {
            return Err(error);
        }
        for (key, value) in keys.iter().zip(&values).take(request.count as usize) {
            visit(*key, *value);
        }
        if is_last {
            return Ok(());
        }
        resume_from = position;
    }
}
