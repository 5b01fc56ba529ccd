//! Return codes, and the pointers that callers pass.
//!
//! These pointer types can't be built in Rust. They only arrive as arguments from C, where NVML's
//! contract makes them null or valid, and that is what makes their methods sound.

use std::ffi::{CStr, c_char};

#[derive(Clone, Copy)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    ArgumentVersionMismatch = 25,
    Unknown = 999,
}

pub type Outcome<T = ()> = Result<T, Error>;

/// A pointer to one value.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn set(&self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: not null, so valid by NVML's contract.
        unsafe { self.0.write(value) };
        Ok(())
    }

    /// For arguments that the caller fills in first.
    pub fn get(&self) -> Outcome<T>
    where
        T: Copy,
    {
        // SAFETY: null or valid by NVML's contract.
        unsafe { self.0.as_ref() }
            .copied()
            .ok_or(Error::InvalidArgument)
    }

    /// The array that follows, where `T` is only the head of the caller's structure.
    pub fn rest(&self) -> Array {
        Array(self.0.wrapping_add(1).cast())
    }
}

/// A pointer to an array, whose capacity the caller gives apart.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array(*mut u8);

impl Array {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn fill<T>(self, capacity: u32, rows: &[T]) -> Outcome {
        if rows.len() > capacity as usize {
            return Err(Error::InsufficientSize);
        }
        if rows.is_empty() {
            return Ok(());
        }
        if self.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: the caller vouches for `capacity` rows, of the size that this driver uses.
        unsafe { self.0.copy_from(rows.as_ptr().cast(), size_of_val(rows)) };
        Ok(())
    }

    /// For rows that the caller fills in first.
    pub fn update<T: Copy>(self, count: u32, change: impl Fn(T) -> T) -> Outcome {
        if self.is_null() {
            return Err(Error::InvalidArgument);
        }
        for at in 0..count as usize {
            // SAFETY: the caller vouches for `count` rows, and any bytes are valid in the C
            // structures that this is used for.
            unsafe {
                let row = self.0.cast::<T>().add(at);
                row.write(change(row.read()));
            }
        }
        Ok(())
    }

    pub fn fill_text(self, capacity: u32, text: &[u8]) -> Outcome {
        self.fill(capacity, &[text, &[0]].concat())
    }
}

/// A C string.
#[repr(transparent)]
pub struct InText(*const c_char);

impl InText {
    pub fn bytes(&self) -> Outcome<&[u8]> {
        if self.0.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: not null, so a C string by NVML's contract.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }
}

/// A text in a C array.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

/// The `version` field of revision `revision` of a structure.
pub const fn struct_version<T>(revision: u32) -> u32 {
    size_of::<T>() as u32 | revision << 24
}
