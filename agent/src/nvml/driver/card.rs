//! One card as the child has it open, and one read of it.

use nvml_wrapper::{Device, enum_wrappers::device::TemperatureSensor};

use super::{
    gpm::{self, Gpm},
    holders, memory, mig,
    raw::known,
    samples, vgpu,
    vitals::{self, above_zero},
    xids::Xids,
};
use crate::{
    driver::Version,
    nvml::protocol::{Guest, RawReading, Read},
    observation::{Absence, Count, Gauges, Holder, Known, Level, Mode, Profile, Reading, Vitals},
};

pub struct Card<'a> {
    device: Device<'a>,
    version: Option<Version>,
    /// Without regard to MIG, which can be turned on and off meanwhile.
    mode: Mode,
    instances: Option<mig::Instances<'a>>,
    has_gpm: Known<()>,
    gpm: Gpm<'a>,
    xids: Known<Xids>,
}

impl<'a> Card<'a> {
    pub fn open(device: Device<'a>, version: Option<Version>, use_gpm: bool) -> Self {
        Self {
            version,
            mode: vgpu::mode(&device),
            instances: None,
            has_gpm: if use_gpm {
                gpm::support(&device)
            } else {
                Err(Absence::TurnedOff)
            },
            gpm: Gpm::default(),
            xids: Xids::watch(&device),
            device,
        }
    }

    pub fn read(&mut self, read: &Read) -> RawReading {
        let memory = memory(&self.device);
        let unchanged = read.skip_list_at_bytes == Some(memory.map(|memory| memory.used_bytes));
        let mut guests = Vec::new();
        let holders = (!unchanged).then(|| self.holders(&mut guests));
        let device = &self.device;
        let profile = self.has_gpm.and_then(|()| self.gpm.read(device, None));
        let instances = self
            .instances
            .as_mut()
            .map(|instances| instances.read(device, self.has_gpm));
        let vitals = read.with_vitals.then(|| self.vitals(&profile));

        let has_samples = instances
            .is_none()
            .then_some(())
            .ok_or(Absence::NotSupported);
        // Read first: if this shows work, the samples read after it must show that work too.
        let rates = has_samples.and_then(|()| known(device.utilization_rates()));
        let samples = has_samples.and_then(|()| samples::of_device(device, read.cursor_micros));
        let rows = has_samples.and_then(|()| match self.mode {
            Mode::VgpuHost => vgpu::rows(device, read.cursor_micros),
            _ => samples::by_process(device, read.cursor_micros),
        });
        let rates = rates.map(|rates| (rates.gpu, rates.memory));
        let gauges = Gauges {
            energy_millijoules: known(device.total_energy_consumption()),
            power_milliwatts: known(device.power_usage()),
            temperature_celsius: above_zero(known(device.temperature(TemperatureSensor::Gpu))),
            memory,
            memory_percent: rates.and_then(|(_, percent)| {
                (percent <= 100).then_some(percent).ok_or(Absence::Failed)
            }),
        };
        let mode = if instances.is_some() {
            Mode::Mig
        } else {
            self.mode
        };
        RawReading {
            percent_now: rates.map(|(percent, _)| percent),
            samples,
            rows,
            has_gpm: self.has_gpm,
            guests,
            rest: Reading {
                holders,
                gauges,
                profile,
                instances: instances.unwrap_or_default(),
                vitals,
                ..Reading::absent(mode, Absence::NotSupported)
            },
        }
    }

    /// Instances are looked for with the list, since a new one changes the used memory too.
    fn holders(&mut self, guests: &mut Vec<Guest>) -> Known<Vec<Holder>> {
        if self.mode == Mode::VgpuHost {
            let holders;
            (holders, *guests) = vgpu::guests(&self.device)?;
            return Ok(holders);
        }
        match mig::is_enabled(&self.device) {
            Ok(false) => self.instances = None,
            // If this fails, so does the next sample of an instance that has gone.
            Ok(true) => drop(self.instances.get_or_insert_default().find(&self.device)),
            Err(_) => {}
        }
        holders::list(&self.device)
    }

    fn vitals(&self, profile: &Known<Profile>) -> Vitals {
        let mut vitals = vitals::read(&self.device, self.version, profile);
        if self.mode == Mode::VgpuGuest {
            vitals.level(Level::IsLicensed, vgpu::is_licensed(&self.device));
        }
        match &self.xids {
            Ok(xids) => {
                let codes = xids.fetch(self.device.nvml()).into_iter();
                vitals
                    .counts
                    .extend(codes.map(|code| (Count::Xids(code), Ok(1))));
            }
            Err(why) => vitals.counts.push((Count::Xids(0), Err(*why))),
        }
        vitals
    }
}
