//! The text form of each type that an option can have.

use super::{DeviceKind, LevelFilter};

pub(super) trait OptionValue: Sized {
    /// Completes the sentence "expected ...".
    fn expected() -> String;
    fn from_text(text: &str) -> Option<Self>;
    fn to_text(&self) -> String;
}

macro_rules! parsed_by_std {
    ($($type:ty => $expected:literal),+) => {$(
        impl OptionValue for $type {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_text(text: &str) -> Option<Self> {
                text.parse().ok()
            }

            fn to_text(&self) -> String {
                self.to_string()
            }
        }
    )+};
}

parsed_by_std!(usize => "a whole number", u64 => "a whole number", String => "text");

impl OptionValue for bool {
    fn expected() -> String {
        "true or false".to_owned()
    }

    fn from_text(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Some(true),
            "0" | "false" | "no" | "off" => Some(false),
            _ => None,
        }
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

impl OptionValue for DeviceKind {
    fn expected() -> String {
        format!("one of {}", Self::ALL.map(Self::name).join(", "))
    }

    fn from_text(text: &str) -> Option<Self> {
        Self::from_name(text)
    }

    fn to_text(&self) -> String {
        self.name().to_owned()
    }
}

impl OptionValue for LevelFilter {
    fn expected() -> String {
        format!("one of {}", Self::iter().map(|level| level.to_text()).collect::<Vec<_>>().join(", "))
    }

    fn from_text(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("warning") { Some(Self::Warn) } else { text.parse().ok() }
    }

    fn to_text(&self) -> String {
        self.as_str().to_ascii_lowercase()
    }
}
