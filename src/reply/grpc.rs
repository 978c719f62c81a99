//! The little of gRPC and Connect that a refusal and a verdict need, so that neither depends on tonic.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::{Cause, decimal::decimal};
use crate::util::{
    header_scan,
    time::{MILLISECOND, MINUTE, Micros, SECOND},
};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const DETAILS: HeaderName = HeaderName::from_static("grpc-status-details-bin");
const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// The fields of a trailers-only status.
pub(super) const NAMES: [HeaderName; 4] = [STATUS, MESSAGE, DETAILS, PUSHBACK];

/// A client with a retry policy sleeps for the whole pushback, so its caller would hang on a long one.
const MAX_PUSHBACK: Micros = MINUTE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GrpcCode(pub(super) u16);

impl GrpcCode {
    pub(crate) const INVALID_ARGUMENT: Self = Self(3);
    pub(crate) const RESOURCE_EXHAUSTED: Self = Self(8);
    pub(crate) const INTERNAL: Self = Self(13);
    pub(crate) const UNAVAILABLE: Self = Self(14);

    /// The status in a response's headers or trailers.
    #[inline]
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        static NAME: HeaderName = STATUS;
        header_scan::lines(headers, &NAME).first()?.to_str().ok()?.parse().ok().map(Self)
    }

    /// As `google.rpc.Code` maps them.
    pub(super) fn http_status(self) -> u16 {
        const BY_CODE: [u16; 17] =
            [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
        BY_CODE.get(usize::from(self.0)).copied().unwrap_or(500)
    }
}

/// The trailers that tonic will make of `error`: those of a `Status` anywhere in its sources.
#[cfg(feature = "tonic")]
pub(crate) fn error_trailers<E: 'static>(error: &E) -> Option<HeaderMap> {
    use std::{any::Any, error::Error};

    let error: &dyn Any = error;
    let status = error.downcast_ref::<tonic::Status>().or_else(|| {
        let boxed: &(dyn Error + 'static) =
            &**error.downcast_ref::<Box<dyn Error + Send + Sync>>()?;
        std::iter::successors(Some(boxed), |&error| error.source())
            .find_map(|error| error.downcast_ref())
    })?;
    let mut trailers = HeaderMap::new();
    // The code is written first, and is all that must be there.
    _ = status.add_header(&mut trailers);
    Some(trailers)
}

#[cfg(not(feature = "tonic"))]
pub(crate) fn error_trailers<E>(_: &E) -> Option<HeaderMap> {
    None
}

/// Whether this is the content type of gRPC or gRPC-Web.
#[inline]
pub(super) fn is_grpc(content_type: &HeaderValue) -> bool {
    const PREFIX: &[u8] = b"application/grpc";
    content_type.as_bytes().split_at_checked(PREFIX.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(PREFIX) && rest.first().is_none_or(|byte| b"+-; ".contains(byte))
    })
}

/// Writes the fields of a trailers-only refusal.
pub(super) fn write_status(headers: &mut HeaderMap, cause: Cause, wait: Option<Micros>) {
    let (wording, message) = (cause.wording(), message(cause));
    let details = STANDARD_NO_PAD.encode(rpc_status(wording.grpc, &message, wait));
    let text =
        |text: String| HeaderValue::try_from(text).expect("wordings and base64 are visible ASCII");
    headers.insert(STATUS, decimal(wording.grpc.0.into()));
    headers.insert(MESSAGE, text(message));
    headers.insert(DETAILS, text(details));
    // A negative pushback means "do not retry".
    let pushback = wait.filter(|&wait| wait <= MAX_PUSHBACK && cause != Cause::UsageCap);
    headers.insert(PUSHBACK, pushback.map_or(-1, |wait| wait.div_ceil(MILLISECOND) as i32).into());
}

/// Returns Connect's error object. Without it, a Connect client takes any 429 for an outage.
pub(super) fn connect_error(cause: Cause, wait: Option<Micros>) -> String {
    let code = match cause.wording().grpc {
        GrpcCode::INVALID_ARGUMENT => "invalid_argument",
        GrpcCode::RESOURCE_EXHAUSTED => "resource_exhausted",
        GrpcCode::UNAVAILABLE => "unavailable",
        _ => "internal",
    };
    let details = wait.map_or_else(String::new, |wait| {
        let value = STANDARD_NO_PAD.encode(retry_info(wait));
        format!(r#","details":[{{"type":"google.rpc.RetryInfo","value":"{value}"}}]"#)
    });
    format!(r#"{{"code":"{code}","message":"{}"{details}}}"#, message(cause))
}

/// Returns the frame that ends a Connect stream with `error`.
pub(super) fn connect_end_of_stream(error: &str) -> Vec<u8> {
    const END_OF_STREAM: u8 = 2;
    let message = format!(r#"{{"error":{error}}}"#);
    [&[END_OF_STREAM][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat()
}

fn message(cause: Cause) -> String {
    [cause.wording().code, ": ", cause.wording().detail].concat()
}

/// A `google.rpc.Status`, with a `google.rpc.RetryInfo` if waiting can help.
fn rpc_status(code: GrpcCode, message: &str, wait: Option<Micros>) -> Vec<u8> {
    let status = Proto::new().number(1, code.0.into()).bytes(2, message.as_bytes());
    let Some(wait) = wait else {
        return status.0;
    };
    let any = Proto::new()
        .bytes(1, b"type.googleapis.com/google.rpc.RetryInfo")
        .bytes(2, &retry_info(wait));
    status.bytes(3, &any.0).0
}

fn retry_info(wait: Micros) -> Vec<u8> {
    let delay = Proto::new().number(1, wait / SECOND).number(2, wait % SECOND * 1_000);
    Proto::new().bytes(1, &delay.0).0
}

/// A protobuf message, field by field.
struct Proto(Vec<u8>);

impl Proto {
    /// With room for a whole status, so that it never grows.
    fn new() -> Self {
        Self(Vec::with_capacity(256))
    }

    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn bytes(self, field: u64, value: &[u8]) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.len() as u64);
        message.0.extend_from_slice(value);
        message
    }

    fn varint(mut self, value: u64) -> Self {
        leb128::write::unsigned(&mut self.0, value).expect("a Vec takes any write");
        self
    }
}
