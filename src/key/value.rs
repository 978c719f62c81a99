//! The value that a key has for one caller.

use std::{borrow::Cow, fmt, net::IpAddr};

use http::HeaderValue;
use uuid::Uuid;

use super::ClientAddr;
use crate::util::digest::{Digester, KeyDigest};

/// Who a caller is: what a [`Key`](crate::Key) finds in a request, and what a
/// [`Limiter`](crate::Limiter) is asked about.
///
/// Text, bytes, integers, UUIDs and addresses convert into it, and so do tuples, for keys made
/// with [`Key::and`](crate::Key::and). An integer or UUID is the same key as its text. An address
/// is never the same key as any text. `Debug` does not show the value.
#[derive(Clone)]
pub struct KeyValue<'a>(Value<'a>);

#[derive(Clone)]
enum Value<'a> {
    Text(Cow<'a, [u8]>),
    Number(u64),
    Uuid(Uuid),
    Address(ClientAddr),
    Parts(Vec<KeyValue<'a>>),
    Fallback(Box<KeyValue<'a>>),
    Shared,
}

impl<'a> KeyValue<'a> {
    /// The one allowance of [`Key::global`](crate::Key::global), and of requests with no key.
    pub fn shared() -> Self {
        Self(Value::Shared)
    }

    /// `value` as the second key of [`Key::or`](crate::Key::or) finds it. It is kept apart from
    /// the same text found by the first, so nobody can spend an account's allowance by naming it.
    /// For the third key of a chain, wrap the value twice.
    pub fn fallback(value: impl Into<KeyValue<'a>>) -> Self {
        match value.into() {
            unmistakable @ Self(Value::Address(_) | Value::Shared) => unmistakable,
            value => Self(Value::Fallback(Box::new(value))),
        }
    }

    /// Flat, so that it does not matter how the parts were bracketed.
    pub(super) fn and(self, other: Self) -> Self {
        let mut parts = match self.0 {
            Value::Parts(parts) => parts,
            value => {
                let mut parts = Vec::with_capacity(2);
                parts.push(Self(value));
                parts
            }
        };
        match other.0 {
            Value::Parts(more) => parts.extend(more),
            value => parts.push(Self(value)),
        }
        Self(Value::Parts(parts))
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(&self.0, Value::Text(text) if text.is_empty())
    }

    pub(super) fn is_shared(&self) -> bool {
        matches!(self.0, Value::Shared)
    }

    pub(super) fn is_address(&self) -> bool {
        matches!(self.0, Value::Address(_))
    }

    pub(super) fn parts(&self) -> usize {
        if let Value::Parts(parts) = &self.0 { parts.len() } else { 1 }
    }

    /// Returns what [`fallback`](Self::fallback) would have made this of.
    pub(super) fn as_fallback(&self) -> Option<&Self> {
        match &self.0 {
            Value::Fallback(value) => Some(value),
            _ => self.is_address().then_some(self),
        }
    }

    pub(crate) fn check_is_one_caller(&self, ipv6_prefix: u8) -> Result<(), String> {
        match &self.0 {
            Value::Address(address) => address.check_is_one_client(ipv6_prefix),
            Value::Parts(parts) => {
                parts.iter().try_for_each(|part| part.check_is_one_caller(ipv6_prefix))
            }
            Value::Fallback(value) => value.check_is_one_caller(ipv6_prefix),
            _ => Ok(()),
        }
    }

    /// IPv6 addresses are first grouped by `ipv6_prefix`.
    #[inline(always)]
    pub(crate) fn digest(&self, digester: &Digester, ipv6_prefix: u8) -> KeyDigest {
        match &self.0 {
            Value::Text(text) => digester.text(text),
            _ => self.digest_other(digester, ipv6_prefix),
        }
    }

    /// No key has a field with this tag, so a caller cannot send one that cancels a scope.
    pub(crate) fn digest_in_scope(
        &self,
        scope: &str,
        digester: &Digester,
        ipv6_prefix: u8,
    ) -> KeyDigest {
        let mut fields = digester.fields();
        self.add_to(fields.add(b'S', scope.as_bytes()), ipv6_prefix);
        fields.finish()
    }

    fn digest_other(&self, digester: &Digester, ipv6_prefix: u8) -> KeyDigest {
        self.with_text(|text| digester.text(text)).unwrap_or_else(|| {
            let mut fields = digester.fields();
            self.add_to(&mut fields, ipv6_prefix);
            fields.finish()
        })
    }

    fn add_to(&self, fields: &mut crate::util::digest::Fields<'_>, ipv6_prefix: u8) {
        match &self.0 {
            Value::Text(_) | Value::Number(_) | Value::Uuid(_) => {
                self.with_text(|text| fields.add(b't', text));
            }
            Value::Address(address) => {
                address.grouped(ipv6_prefix).with_bytes(|bytes| fields.add(b'a', bytes));
            }
            Value::Parts(parts) => {
                fields.add(b'(', &[]);
                parts.iter().for_each(|part| part.add_to(fields, ipv6_prefix));
                fields.add(b')', &[]);
            }
            Value::Fallback(value) => value.add_to(fields.add(b'f', &[]), ipv6_prefix),
            Value::Shared => drop(fields.add(b's', &[])),
        }
    }

    /// Calls `read` with the value's text, if it has one.
    pub(super) fn with_text<T>(&self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        Some(match &self.0 {
            Value::Text(text) => read(text),
            Value::Number(number) => read(itoa::Buffer::new().format(*number).as_bytes()),
            Value::Uuid(id) => {
                read(id.hyphenated().encode_lower(&mut Uuid::encode_buffer()).as_bytes())
            }
            _ => return None,
        })
    }

    /// For the log, and only of a key that the user has marked as loggable.
    pub(crate) fn reveal(&self) -> String {
        const MAX_LEN: usize = 128;
        self.spell(&|text| text[..text.len().min(MAX_LEN)].escape_ascii().to_string())
    }

    /// For the user's own code, which is given the whole of it.
    pub(crate) fn to_text(&self) -> String {
        self.spell(&|text| String::from_utf8_lossy(text).into())
    }

    /// Returns the address that this text spells, if it spells one.
    pub(crate) fn as_address(&self) -> Option<KeyValue<'static>> {
        let address: ClientAddr =
            self.with_text(|text| str::from_utf8(text).ok()?.parse().ok())??;
        Some(address.into())
    }

    fn spell(&self, write: &dyn Fn(&[u8]) -> String) -> String {
        match &self.0 {
            Value::Address(address) => address.to_string(),
            Value::Parts(parts) => {
                parts.iter().map(|part| part.spell(write)).collect::<Vec<_>>().join(", ")
            }
            Value::Fallback(value) => value.spell(write),
            _ => self.with_text(write).unwrap_or_default(),
        }
    }
}

impl fmt::Debug for KeyValue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyValue").finish_non_exhaustive()
    }
}

macro_rules! conversions {
    ($($value:ident: $type:ty => $convert:expr;)*) => {$(
        impl<'a> From<$type> for KeyValue<'a> {
            #[inline]
            fn from($value: $type) -> Self {
                $convert
            }
        }
    )*};
}

conversions! {
    bytes: Cow<'a, [u8]> => Self(Value::Text(bytes));
    bytes: &'a [u8] => Cow::Borrowed(bytes).into();
    bytes: Vec<u8> => Cow::<[u8]>::Owned(bytes).into();
    text: &'a str => text.as_bytes().into();
    text: &'a String => text.as_bytes().into();
    line: &'a HeaderValue => line.as_bytes().into();
    text: String => text.into_bytes().into();
    number: u64 => Self(Value::Number(number));
    number: &'a u64 => (*number).into();
    number: u32 => u64::from(number).into();
    number: usize => (number as u64).into();
    number: i64 => u64::try_from(number).map_or_else(|_| number.to_string().into(), Self::from);
    number: i32 => i64::from(number).into();
    id: Uuid => Self(Value::Uuid(id));
    id: &'a Uuid => (*id).into();
    address: ClientAddr => Self(Value::Address(address));
    ip: IpAddr => ClientAddr::from(ip).into();
}

impl<'a, A: Into<KeyValue<'a>>, B: Into<KeyValue<'a>>> From<(A, B)> for KeyValue<'a> {
    fn from((a, b): (A, B)) -> Self {
        a.into().and(b.into())
    }
}

impl<'a, A, B, C> From<(A, B, C)> for KeyValue<'a>
where
    A: Into<KeyValue<'a>>,
    B: Into<KeyValue<'a>>,
    C: Into<KeyValue<'a>>,
{
    fn from((a, b, c): (A, B, C)) -> Self {
        ((a, b), c).into()
    }
}
