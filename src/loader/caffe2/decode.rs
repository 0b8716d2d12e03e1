//! Reads a `NetDef` in protobuf's binary or text format.

use bytes::Bytes;
use once_cell::sync::Lazy;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};

use super::proto::NetDef;
use crate::error::Result;
use crate::{check, error};

/// The text parser recurses without a limit of its own.
const MAX_TEXT_DEPTH: usize = 32;

static SCHEMA: Lazy<Option<MessageDescriptor>> = Lazy::new(|| {
    let schemas = DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"))[..]);
    schemas.ok()?.get_message_by_name("caffe2.NetDef")
});

pub fn binary(bytes: Bytes) -> Result<NetDef> {
    NetDef::decode(bytes).map_err(|cause| error!(InvalidProtobuf, "the bytes are not a Caffe2 net: {cause}"))
}

/// The tag of an operator is a control character, so no binary net with an operator passes for text.
pub fn binary_or_text(bytes: Bytes) -> Result<NetDef> {
    if bytes.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) {
        return binary(bytes);
    }
    let invalid = |cause: &dyn std::fmt::Display| error!(InvalidProtobuf, "the text is not a Caffe2 net: {cause}");
    let text = str::from_utf8(&bytes).map_err(|cause| invalid(&cause))?.trim_start_matches('\u{FEFF}');
    check!(depth(text) <= MAX_TEXT_DEPTH, InvalidProtobuf, "the text nests deeper than {MAX_TEXT_DEPTH} levels")?;
    let schema = SCHEMA.clone().ok_or_else(|| error!(Internal, "the library was built without Caffe2's schema"))?;
    let message = DynamicMessage::parse_text_format(schema, text).map_err(|cause| invalid(&cause))?;
    message.transcode_to().map_err(|cause| invalid(&cause))
}

/// How deep messages nest, leaving out strings and comments.
fn depth(text: &str) -> usize {
    let (mut bytes, mut depth, mut deepest) = (text.bytes(), 0usize, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'{' | b'<' => depth += 1,
            b'}' | b'>' => depth = depth.saturating_sub(1),
            b'#' => _ = bytes.find(|&next| next == b'\n'),
            b'"' | b'\'' => {
                while let Some(next) = bytes.next().filter(|&next| next != byte) {
                    if next == b'\\' {
                        bytes.next();
                    }
                }
            }
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}
