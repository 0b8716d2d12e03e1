//! The YAML file that lists a HostManager's devices.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Context, Result};
use crate::ir::{Node, type_and_name};
use crate::options::DeviceKind;
use crate::{check, error};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_DEVICES: usize = 1024;

/// One entry of the file.
#[derive(Debug)]
pub(super) struct DeviceConfig {
    pub name: Option<String>,
    pub kind: DeviceKind,
    /// In bytes.
    pub memory: Option<u64>,
    /// Which GPU of its kind.
    pub ordinal: Option<usize>,
    pub filter: NodeFilter,
}

/// The operators that a device is allowed, by the model's names or by those of the core operators.
#[derive(Clone, Debug, Default)]
pub(super) struct NodeFilter {
    /// Empty means all.
    supported: Vec<String>,
    unsupported: Vec<String>,
}

impl NodeFilter {
    pub fn allows(&self, node: &Node) -> bool {
        let is_listed = |list: &[String]| {
            let is_named = |name: &str| list.iter().any(|listed| listed.eq_ignore_ascii_case(name));
            !list.is_empty() && (is_named(type_and_name(&node.origin).0) || is_named(&node.op.name()))
        };
        (self.supported.is_empty() || is_listed(&self.supported)) && !is_listed(&self.unsupported)
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<DeviceConfig>> {
    let unreadable = |cause| error!(Io, "cannot read it: {cause}");
    let devices = || {
        let size = path.metadata().map_err(unreadable)?.len();
        check!(size <= MAX_FILE_BYTES, InvalidOption, "expected at most {MAX_FILE_BYTES} bytes, found {size}")?;
        let Value::Array(entries) = parse(File::open(path).map_err(unreadable)?)? else {
            return Err(error!(InvalidOption, "expected a list of devices, each starting with \"- \""));
        };
        let count = entries.len();
        check!(
            (1..=MAX_DEVICES).contains(&count),
            InvalidOption,
            "expected 1 to {MAX_DEVICES} devices, found {count}"
        )?;
        entries.into_iter().enumerate().map(|(id, entry)| device(entry).within(|| format!("device {id}"))).collect()
    };
    devices().within(|| format!("the device file {}", path.display()))
}

fn parse(text: impl Read) -> Result<Value> {
    let options = serde_saphyr::options! { with_snippet: false };
    serde_saphyr::from_reader_with_options(text, options)
        .map_err(|cause| error!(InvalidOption, "invalid YAML: {cause}"))
}

fn device(entry: Value) -> Result<DeviceConfig> {
    let mut fields = Fields::new(entry, &["name", "backendName", "parameters"])?;
    let kinds = DeviceKind::ALL.map(DeviceKind::name).join(", ");
    let backend =
        fields.text("backendName")?.ok_or_else(|| error!(InvalidOption, "it needs a backendName: one of {kinds}"))?;
    let unknown = || error!(InvalidOption, "backendName: expected one of {kinds}, found {backend:?}");
    let kind = DeviceKind::from_name(&backend).ok_or_else(unknown)?;
    // Glow writes the parameters as a block of text, which is YAML again.
    let parameters = match fields.0.remove("parameters").unwrap_or_default() {
        Value::String(block) => parse(block.as_bytes()),
        other => Ok(other),
    };
    let keys = ["supportedNodes", "nonSupportedNodes", "deviceMemory", "deviceId"];
    let mut parameters = parameters.and_then(|map| Fields::new(map, &keys)).within(|| "parameters")?;
    Ok(DeviceConfig {
        name: fields.text("name")?.filter(|name| !name.is_empty()),
        kind,
        memory: parameters.number("deviceMemory")?,
        ordinal: parameters.number("deviceId")?.map(|ordinal| ordinal as usize),
        filter: NodeFilter {
            supported: parameters.names("supportedNodes")?,
            unsupported: parameters.names("nonSupportedNodes")?,
        },
    })
}

/// A map whose keys are known.
struct Fields(Map<String, Value>);

impl Fields {
    fn new(value: Value, keys: &[&str]) -> Result<Self> {
        let map = match value {
            Value::Object(map) => map,
            Value::Null => Map::new(),
            other => return Err(error!(InvalidOption, "expected lines of the form \"key: value\", found {other}")),
        };
        match map.keys().find(|key| !keys.contains(&key.as_str())) {
            Some(key) => Err(error!(InvalidOption, "unknown key {key:?}; the keys are {}", keys.join(", "))),
            None => Ok(Self(map)),
        }
    }

    fn text(&mut self, key: &str) -> Result<Option<String>> {
        match self.0.remove(key).unwrap_or_default() {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim().to_owned())),
            Value::Number(number) => Ok(Some(number.to_string())),
            other => Err(error!(InvalidOption, "{key}: expected text or a number, found {other}")),
        }
    }

    fn number(&mut self, key: &str) -> Result<Option<u64>> {
        let parse = |text: String| {
            text.parse().map_err(|_| error!(InvalidOption, "{key}: expected a whole number, found {text:?}"))
        };
        self.text(key)?.map(parse).transpose()
    }

    fn names(&mut self, key: &str) -> Result<Vec<String>> {
        let list = match self.0.get(key).and_then(Value::as_array) {
            Some(items) => {
                Vec::from_iter(items.iter().map(|item| item.as_str().map_or(item.to_string(), str::to_owned))).join(",")
            }
            None => self.text(key)?.unwrap_or_default(),
        };
        let names = Vec::from_iter(list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned));
        match names.iter().find(|name| !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')) {
            Some(name) => {
                Err(error!(InvalidOption, "{key}: expected operators with commas between them, found {name:?}"))
            }
            None => Ok(names),
        }
    }
}
