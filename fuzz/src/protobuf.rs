//! Mutates one field of a protobuf message and keeps the lengths around it right, which changing bytes rarely does.
//! It knows no schema: whatever parses as a message counts as one.

use prost::encoding::{decode_varint, encode_varint};

const EXTREMES: [i64; 10] =
    [1 << 16, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 40, 1 << 47, 1 << 62, i64::MAX, i64::MIN, -(1 << 31)];
const FLOATS: [f32; 10] = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e30, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
const MAX_DEPTH: usize = 24;

#[derive(Clone)]
struct Field {
    key: u64,
    value: Value,
}

#[derive(Clone)]
enum Value {
    Integer(u64),
    Fixed(Vec<u8>),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

/// Has a target's inputs mutated and crossed as protobuf messages.
#[macro_export]
macro_rules! mutate_as_protobuf {
    () => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
            match $crate::protobuf::mutated(&data[..size], seed).filter(|new| new.len() <= max_size) {
                Some(new) => $crate::protobuf::store(&new, data),
                None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
            }
        });
        libfuzzer_sys::fuzz_crossover!(|own: &[u8], other: &[u8], out: &mut [u8], seed: u32| {
            $crate::protobuf::store(&$crate::protobuf::crossed(own, other, seed).unwrap_or_default(), out)
        });
    };
}

/// Copies as much as fits, and gives its length.
pub fn store(bytes: &[u8], out: &mut [u8]) -> usize {
    let len = bytes.len().min(out.len());
    out[..len].copy_from_slice(&bytes[..len]);
    len
}

/// `None` leaves it to libFuzzer's own mutations, which test the decoders.
pub fn mutated(bytes: &[u8], seed: u32) -> Option<Vec<u8>> {
    let mut random = Random(seed.into());
    let mut message = parse(bytes, 0).filter(|_| random.below(16) > 0)?;
    let places = places(&message);
    let place = random.pick(&places)?;
    let (siblings, index) = siblings(&mut message, &place.indices);
    match (random.below(10), &mut siblings[index].value) {
        (0, _) => _ = siblings.remove(index),
        (1, _) => siblings.insert(index, siblings[index].clone()),
        // A name that the model has elsewhere rewires it.
        (2, _) | (_, Value::Message(_)) => {
            let alike: Vec<_> = places.iter().filter(|other| other.field.key & 7 == place.field.key & 7).collect();
            siblings[index].value = random.pick(&alike)?.field.value.clone();
        }
        (_, Value::Integer(value)) => *value = random.integer(*value as i64) as u64,
        (_, Value::Fixed(bytes)) => _ = store(&random.pick(&FLOATS)?.to_le_bytes(), bytes),
        (_, Value::Bytes(bytes)) => mutate_bytes(bytes, &mut random)?,
    }
    Some(encode(&message))
}

/// `own` with a field of `other`, beside or in place of one that lies under the same keys.
pub fn crossed(own: &[u8], other: &[u8], seed: u32) -> Option<Vec<u8>> {
    let (mut random, mut message) = (Random(seed.into()), parse(own, 0)?);
    let (gifts, mut places) = (places(&parse(other, 0)?), places(&message));
    let gift = random.pick(&gifts)?;
    places.retain(|place| place.parent_keys == gift.parent_keys);
    let (siblings, index) = siblings(&mut message, &random.pick(&places)?.indices);
    let is_replaced = siblings[index].key == gift.field.key && random.below(2) == 0;
    siblings.splice(index..index + usize::from(is_replaced), [gift.field.clone()]);
    Some(encode(&message))
}

/// The bytes may be text, raw integers or floats, or varints as in packed lists and postcard.
fn mutate_bytes(bytes: &mut Vec<u8>, random: &mut Random) -> Option<()> {
    let (len, at) = (bytes.len(), random.below(bytes.len().max(1)));
    match random.below(5) {
        0 if len.is_multiple_of(8) => _ = store(&random.integer(0).to_le_bytes(), &mut bytes[at / 8 * 8..]),
        1 if len.is_multiple_of(4) => _ = store(&random.pick(&FLOATS)?.to_le_bytes(), &mut bytes[at / 4 * 4..]),
        0..=2 if len > 0 => _ = bytes.splice(at..=at, varint(random.integer(bytes[at].into()) as u64)),
        _ => {
            bytes.resize(len + 8, 0);
            let new_len = libfuzzer_sys::fuzzer_mutate(bytes, len, len + 8);
            bytes.truncate(new_len);
        }
    }
    Some(())
}

struct Place {
    indices: Vec<usize>,
    parent_keys: Vec<u64>,
    field: Field,
}

/// All fields, at any depth.
fn places(message: &[Field]) -> Vec<Place> {
    fn collect(message: &[Field], indices: &[usize], keys: &[u64], all: &mut Vec<Place>) {
        for (index, field) in message.iter().enumerate() {
            let indices = [indices, &[index]].concat();
            if let Value::Message(inner) = &field.value {
                collect(inner, &indices, &[keys, &[field.key]].concat(), all);
            }
            all.push(Place { indices, parent_keys: keys.to_vec(), field: field.clone() });
        }
    }
    let mut all = Vec::new();
    collect(message, &[], &[], &mut all);
    all
}

/// The message that holds the field at these indices, and its index there.
fn siblings<'a>(message: &'a mut Vec<Field>, indices: &[usize]) -> (&'a mut Vec<Field>, usize) {
    if let [index] = indices {
        return (message, *index);
    }
    let Value::Message(inner) = &mut message[indices[0]].value else { unreachable!("only messages have fields") };
    siblings(inner, &indices[1..])
}

fn parse(mut bytes: &[u8], depth: usize) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = decode_varint(&mut bytes).ok().filter(|&key| key >= 8)?;
        let value = match key & 7 {
            0 => Value::Integer(decode_varint(&mut bytes).ok()?),
            1 => Value::Fixed(bytes.split_off(..8)?.to_vec()),
            5 => Value::Fixed(bytes.split_off(..4)?.to_vec()),
            2 => {
                let len = decode_varint(&mut bytes).ok()? as usize;
                let contents = bytes.split_off(..len)?;
                let may_be_message = depth < MAX_DEPTH && !contents.iter().all(u8::is_ascii_graphic);
                let inner = may_be_message.then(|| parse(contents, depth + 1)).flatten();
                inner.map_or_else(|| Value::Bytes(contents.to_vec()), Value::Message)
            }
            _ => return None,
        };
        fields.push(Field { key, value });
    }
    Some(fields)
}

fn encode(message: &[Field]) -> Vec<u8> {
    let delimited = |bytes: &[u8]| [&varint(bytes.len() as u64), bytes].concat();
    let encode_field = |Field { key, value }: &Field| {
        let value = match value {
            Value::Integer(value) => varint(*value),
            Value::Fixed(bytes) => bytes.clone(),
            Value::Bytes(bytes) => delimited(bytes),
            Value::Message(inner) => delimited(&encode(inner)),
        };
        [varint(*key), value]
    };
    message.iter().flat_map(encode_field).collect::<Vec<_>>().concat()
}

fn varint(value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(value, &mut bytes);
    bytes
}

/// A linear congruential generator, with Knuth's constants.
struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % end
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len().max(1)))
    }

    /// A small one, one near `old`, or an extreme.
    fn integer(&mut self, old: i64) -> i64 {
        match self.below(5) {
            0 => 0,
            1 => self.below(30) as i64 - 4,
            2 => old.wrapping_add(self.below(5) as i64 - 2),
            3 => self.below(4) as i64,
            _ => EXTREMES[self.below(EXTREMES.len())],
        }
    }
}
