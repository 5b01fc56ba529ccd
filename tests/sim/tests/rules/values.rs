//! A card's values, and how they differ by kind, by driver and over time.

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError::{NotSupported, Timeout};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

use crate::nvml::load;
use crate::start;

/// The wrapper's own call can't name a link, and moves ids.
fn field(nvml: &Nvml, device: &Device, id: u32, scope: u32) -> Option<u64> {
    // SAFETY: zeroes are a valid field, there is one, and its type says which member is set.
    unsafe {
        let mut field = nvmlFieldValue_t {
            fieldId: id,
            scopeId: scope,
            ..std::mem::zeroed()
        };
        assert_eq!(
            nvml.lib()
                .nvmlDeviceGetFieldValues(device.handle(), 1, &mut field),
            0
        );
        let value = if field.valueType == 1 {
            field.value.uiVal.into()
        } else {
            field.value.ullVal
        };
        (field.nvmlReturn == 0).then_some(value)
    }
}

#[test]
fn values_change_on_time_and_errors_are_announced() {
    let simulation = start(
        "[[gpu]]
        values = { sm_mhz = 1500, video_mhz = 'n/a', nvlink_tx_kib = 10, pcie_replays = 4294967295 }
        change = [
            { at = '0s', set = { pcie_width = 8, power_cap_ns = 0 }, add = { pcie_replays = 3 } },
            { at = '300ms', link = 17, add = { nvlink_tx_kib = 5 }, xid = 79 },
            { xid = 13 },
        ]",
    );
    let nvml = load(&simulation);
    let card = nvml.device_by_index(0).unwrap();
    let events = nvml.create_event_set().unwrap();
    let events = card
        .register_events(EventTypes::CRITICAL_XID_ERROR, events)
        .unwrap();
    assert!(matches!(events.wait(10), Err(Timeout)));
    assert_eq!(card.clock_info(Clock::SM).unwrap(), 1500);
    assert!(matches!(card.clock_info(Clock::Video), Err(NotSupported)));
    assert_eq!(card.current_pcie_link_width().unwrap(), 16);

    std::thread::scope(|scope| {
        scope.spawn(|| simulation.play());
        assert_eq!(
            events.wait(60_000).unwrap().event_data,
            Some(XidError::Value(79))
        );
    });
    assert_eq!(card.current_pcie_link_width().unwrap(), 8);
    assert_eq!(card.pcie_replay_counter().unwrap(), 2);
    assert_eq!(field(&nvml, &card, 74, 0), Some(0));
    let sent = [0, 17, 18, u32::MAX].map(|link| field(&nvml, &card, 138, link));
    assert_eq!(sent, [Some(10), Some(15), None, Some(185)]);
}

#[test]
fn symbols_and_field_ids_follow_the_driver() {
    for (driver, has_gpm, has_event_reasons, fields) in [
        ("470.256.02", false, false, [None, None, None]),
        ("525.125.06", true, false, [Some(1), None, None]),
        ("570.148.08", true, true, [Some(1), Some(3), None]),
        ("580.65.06", true, true, [Some(1), Some(7), Some(3)]),
        ("580.82.07", true, true, [Some(1), Some(3), Some(7)]),
    ] {
        let simulation = start(&format!(
            "driver = '{driver}'
            gpu = [{{ values = {{ hw_thermal_ns = 7, power_smoothing = 3 }} }}]"
        ));
        let nvml = load(&simulation);
        let card = nvml.device_by_index(0).unwrap();
        assert_eq!(card.gpm_support().is_ok(), has_gpm, "{driver}");
        assert_eq!(
            nvml.lib().nvmlDeviceGetCurrentClocksEventReasons.is_ok(),
            has_event_reasons
        );
        assert!(card.current_throttle_reasons().is_ok());
        assert_eq!(
            [165, 252, 270].map(|id| field(&nvml, &card, id, 0)),
            fields,
            "{driver}"
        );
    }
}

#[test]
fn each_kind_of_card_lacks_what_the_real_one_does() {
    for (kind, expected) in [
        ("datacenter", [true, true, true, true, true]),
        ("geforce", [true, true, false, false, false]),
        ("unified", [false, true, false, false, false]),
        ("vgpu_guest", [true, false, false, false, false]),
    ] {
        let simulation = start(&format!("gpu = [{{ kind = '{kind}' }}]"));
        let nvml = load(&simulation);
        let card = nvml.device_by_index(0).unwrap();
        let has = [
            card.memory_info().is_ok(),
            card.power_usage().is_ok(),
            field(&nvml, &card, 3, 0).is_some(),
            field(&nvml, &card, 138, u32::MAX).is_some(),
            card.gpm_support().unwrap(),
        ];
        assert_eq!(has, expected, "{kind}");
    }
}
