use super::*;

fn environment(pairs: &'static [(&str, &str)]) -> impl Fn(&str) -> Option<String> {
    |name| pairs.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
}

#[test]
fn every_default_reads_back() {
    for entry in TABLE {
        assert_eq!(Options::default().with(entry.keyword, &entry.default_value()), Ok(Options::default()));
    }
}

#[test]
fn an_option_answers_to_all_its_names() {
    for name in ["backend", "glow_backend", "onnxifi_backend", "glow_onnxifi_backend"] {
        let options = Options::default().with(name, " interpreter\n").unwrap();
        assert_eq!(options.backend, DeviceKind::Interpreter);
        assert_eq!(options.get(name).unwrap(), "Interpreter");
    }
}

#[test]
fn settings_override_the_environment() {
    let variables = environment(&[("GLOW_NUM_THREADS", "junk"), ("GLOW_NUM_DEVICES", "3"), ("GLOW_LOG", "")]);
    let options = Options::layered(&variables, &[("glow_num_threads", "2")]).unwrap();
    assert_eq!(options, Options { num_threads: 2, num_devices: 3, ..Options::default() });
}

#[test]
fn a_bad_variable_is_named() {
    let error = Options::layered(&environment(&[("GLOW_NUM_THREADS", "two")]), &[]).unwrap_err();
    assert_eq!(error.to_string(), "option GLOW_NUM_THREADS: expected a whole number from 0 to 1024, found \"two\"");
}

#[test]
fn a_refused_value_changes_nothing() {
    let mut options = Options::default();
    for value in ["", "-1", "1025", "1.5", "2 3", "99999999999999999999999"] {
        assert!(matches!(options.set("num_devices", value), Err(OptionError::BadValue { .. })), "{value}");
    }
    assert!(matches!(options.set("num_device", "1"), Err(OptionError::UnknownName { .. })));
    assert_eq!(options, Options::default());
}
