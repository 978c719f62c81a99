//! The ways in which a server or proxy may read one path.
//!
//! Backends differ in which steps they take before routing, and in what order. So each step below
//! may be taken or left out, and every path that can result is a reading.

use percent_encoding::percent_decode;

/// A path with more readings than this, in number or in bytes, is refused. No client sends one by
/// accident, and the bounds keep the work linear.
const MAX_READINGS: usize = 64;
const MAX_BYTES: usize = 512 << 10;

type Step = fn(&[u8]) -> Vec<u8>;

const STEPS: [Step; 11] = [
    turn_backslashes,
    drop_parameters,
    resolve_dots,
    merge_slashes,
    decode,
    resolve_dots,
    decode_slashes,
    resolve_dots,
    merge_slashes,
    resolve_dots,
    trim_slash,
];

/// Whether `path` has only one reading. It may say no to a path that has.
#[inline]
pub(super) fn is_plain(path: &[u8]) -> bool {
    // This has no early exit, so that the compiler can test many bytes at a time.
    let pairs = path.iter().zip(path.get(1..).unwrap_or_default());
    let is_odd = pairs.fold(false, |is_odd, (&before, &byte)| {
        let is_special = (byte == b'%') | (byte == b';') | (byte == b'\\');
        is_odd | is_special | (before == b'/') & ((byte == b'/') | (byte == b'.'))
    });
    !is_odd && !matches!(path, [_, .., b'/'])
}

/// Returns every reading, starting with `path` itself, or `None` if there are too many.
pub(super) fn readings(path: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut readings = vec![path.to_vec()];
    for step in STEPS {
        for earlier in 0..readings.len() {
            let reading = step(&readings[earlier]);
            if !readings.contains(&reading) {
                readings.push(reading);
            }
            if readings.len() > MAX_READINGS || readings.len() * path.len() > MAX_BYTES {
                return None;
            }
        }
    }
    Some(readings)
}

/// Returns the reading that takes every step, or `None` if the path is plain.
#[inline]
pub(crate) fn tidied(path: &str) -> Option<Vec<u8>> {
    let path = path.as_bytes();
    (!is_plain(path)).then(|| STEPS.iter().fold(path.to_vec(), |path, step| step(&path)))
}

/// Decodes each segment by itself, as axum does a parameter. A slash in one stays `%2F`.
pub(super) fn decode(path: &[u8]) -> Vec<u8> {
    let decoded = |segment| {
        let bytes: Vec<u8> = percent_decode(segment).collect();
        segments(&bytes).collect::<Vec<_>>().join(&b"%2F"[..])
    };
    segments(path).map(decoded).collect::<Vec<_>>().join(&b'/')
}

fn decode_slashes(path: &[u8]) -> Vec<u8> {
    let (mut decoded, mut unread) = (Vec::with_capacity(path.len()), path);
    while let Some((&byte, rest)) = unread.split_first() {
        let (byte, rest) = unread.strip_prefix(b"%2F").map_or((byte, rest), |rest| (b'/', rest));
        decoded.push(byte);
        unread = rest;
    }
    turn_backslashes(&decoded)
}

/// IIS and parsers of the WHATWG URL standard do this.
fn turn_backslashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

/// Java's servlet containers leave out whatever follows a `;` in a segment.
fn drop_parameters(path: &[u8]) -> Vec<u8> {
    let names = segments(path).filter_map(|segment| segment.split(|&byte| byte == b';').next());
    names.collect::<Vec<_>>().join(&b'/')
}

fn merge_slashes(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|byte, before| (*before, *byte) == (b'/', b'/'));
    merged
}

/// This follows RFC 3986, section 5.2.4, in which an empty segment is one that `..` can remove.
fn resolve_dots(path: &[u8]) -> Vec<u8> {
    let (mut kept, mut ends_in_dots) = (Vec::new(), false);
    for segment in segments(path) {
        ends_in_dots = matches!(segment, b"." | b"..");
        if !ends_in_dots {
            kept.push(segment);
        } else if segment == b".." && kept.len() > 1 {
            kept.pop();
        }
    }
    kept.extend(ends_in_dots.then_some(&b""[..]));
    kept.join(&b'/')
}

fn trim_slash(path: &[u8]) -> Vec<u8> {
    let end = path.iter().rposition(|&byte| byte != b'/').unwrap_or(0);
    path.get(..=end).unwrap_or_default().to_vec()
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}
