//! The values of our own attributes. All of these are public: add to them, but change none.

use crate::{
    ledger::{Method, Remainder, Standing},
    observation::{
        Absence, Activity, Clock, Direction, Ecc, LinkError, Mode, Scheduler, Stall, Throttle,
    },
};

pub trait Word {
    fn word(self) -> &'static str;
}

macro_rules! words {
    ($($kind:ident { $($value:ident $word:literal)* })*) => {
        $(impl Word for $kind {
            fn word(self) -> &'static str {
                match self { $(Self::$value => $word),* }
            }
        })*
        #[cfg(test)]
        const ALL: &[&str] = &[$($($word,)*)*];
    };
}

words! {
    Method { Sampled "sampled" Exclusive "exclusive" Estimated "estimated" }
    Remainder { Idle "idle" NoOwner "no_owner" UnknownProcess "unknown_process" Late "late" }
    Absence {
        NotSupported "not_supported"
        NoPermission "no_permission"
        GpuLost "gpu_lost"
        Failed "failed"
        NoAnswer "no_answer"
        MigWithoutGpm "mig_without_gpm"
        TurnedOff "turned_off"
        Passthrough "passthrough"
    }
    Mode {
        Whole "whole"
        Mig "mig"
        VgpuHost "vgpu_host"
        VgpuGuest "vgpu_guest"
        Passthrough "passthrough"
    }
    Activity { Engine "engine" Sm "sm" Occupancy "occupancy" Tensor "tensor" Dram "dram" }
    Clock { Graphics "graphics" Sm "sm" Memory "memory" Video "video" }
    Throttle {
        ApplicationClocks "application_clocks"
        PowerCap "power_cap"
        HardwareSlowdown "hw_slowdown"
        SyncBoost "sync_boost"
        SoftwareThermal "sw_thermal"
        HardwareThermal "hw_thermal"
        PowerBrake "power_brake"
        DisplayClocks "display_clocks"
    }
    Stall { CpuThrottled "cpu_throttled" Cpu "cpu" Memory "memory" Io "io" }
    Standing { Assigned "assigned" Unassigned "unassigned" Unknown "unknown" }
    Scheduler { Kubernetes "kubernetes" Slurm "slurm" Passthrough "passthrough" }
    Ecc { Corrected "corrected" Uncorrected "uncorrected" }
    LinkError { Replay "replay" Recovery "recovery" Crc "crc" }
    Direction { Transmit "transmit" Receive "receive" }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_every_word() {
        let manual = include_str!("../../../docs/telemetry.md");
        for word in super::ALL {
            assert!(
                manual.contains(&format!("`{word}`")),
                "docs/telemetry.md lacks `{word}`"
            );
        }
    }
}
