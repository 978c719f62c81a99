//! A refused request, and its forms on the wire.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};

use super::{Cause, Protocol, Report, Responder, decimal::decimal, grpc};
use crate::{
    key::RequestHead,
    layer::request_id::RequestId,
    limiter::Allowance,
    reply::ResponseBody,
    util::time::{Micros, whole_seconds},
};

const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");

/// Why a request was refused, and when to try again.
///
/// A Layer's refusal carries one as a response extension, and [`Limiter::check`] returns one as
/// its error. With `?` it becomes the same reply that a Layer would send: it is an axum response,
/// and converts into an `http::Response` or a `tonic::Status`.
///
/// [`Limiter::check`]: crate::Limiter::check
#[derive(Clone)]
pub struct Refusal(Box<Details>);

#[derive(Clone)]
struct Details {
    cause: Cause,
    wait: Option<Micros>,
    report: Option<Report>,
    /// When a lock ends, as a date. A limit's reset is in its report.
    lock_ends: Option<Micros>,
    request_id: Option<RequestId>,
    responder: Arc<Responder>,
    /// Whether a Layer sent it, so that no handler has run.
    from_layer: bool,
    /// What the server did wrong. It is in the message, and never in a reply.
    mistake: Option<String>,
}

impl Refusal {
    pub(super) fn new(
        responder: Arc<Responder>,
        cause: Cause,
        wait: Option<Micros>,
        report: Option<Report>,
        request_id: Option<RequestId>,
    ) -> Self {
        Self(Box::new(Details {
            cause,
            wait,
            report,
            lock_ends: None,
            request_id,
            responder,
            from_layer: false,
            mistake: None,
        }))
    }

    /// Why the request was refused.
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// The status of the HTTP response.
    pub fn status(&self) -> StatusCode {
        self.0.responder.problems.status(self.cause())
    }

    /// The exact time until the same request would pass. `None` if waiting cannot help.
    /// For concurrency and an unavailable store it is only a hint.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.wait.map(Duration::from_micros)
    }

    /// The name of the limit that refused, if one did.
    pub fn limit_name(&self) -> Option<&str> {
        let Report { rules, decision, .. } = self.0.report.as_ref()?;
        Some(&rules[decision.denied?.limit].name)
    }

    /// The limit that refused, and what it has left. It is `None` if no limit did, or if the store
    /// could not say.
    pub fn allowance(&self) -> Option<Allowance> {
        let report = self.known_report()?;
        Some(report.allowance(report.decision.denied?.limit))
    }

    /// The request's id, if a [`RequestIdLayer`](crate::RequestIdLayer) gave it one.
    pub fn request_id(&self) -> Option<&RequestId> {
        self.0.request_id.as_ref()
    }

    /// The wait as `Retry-After` gives it: whole seconds, rounded up.
    pub fn retry_after_seconds(&self) -> Option<u64> {
        self.0.wait.map(|wait| whole_seconds(wait).max(1))
    }

    pub(super) fn explained(mut self, mistake: String) -> Self {
        self.0.mistake = Some(mistake);
        self
    }

    /// Gives a lockout's refusal the date `now`, for the style's reset header.
    pub(crate) fn dated(mut self, now: Micros) -> Self {
        self.0.lock_ends = self.0.wait.map(|wait| now + wait);
        self
    }

    /// A store that cannot take a charge has nothing true to say of what remains.
    fn known_report(&self) -> Option<&Report> {
        self.0.report.as_ref().filter(|_| self.cause() != Cause::Unavailable)
    }

    pub(crate) fn is_from_layer(&self) -> bool {
        self.0.from_layer
    }

    pub(crate) fn is_from(&self, responder: &Responder) -> bool {
        std::ptr::eq(&*self.0.responder, responder)
    }

    /// A Layer's answer to `request`, in the protocol that it spoke.
    pub(crate) fn answer(mut self, request: RequestHead<'_>) -> Rejection {
        self.0.from_layer = true;
        let protocol = Protocol::of(request);
        let content_type = protocol.stream_type().map(|_| request.headers()[CONTENT_TYPE].clone());
        Rejection(Some((self, protocol, content_type.map(Box::new))))
    }

    /// A Layer's answer to a request whose handler may have run.
    pub(crate) fn in_place_of_response(self, protocol: Protocol) -> Rejection {
        Rejection(Some((self, protocol, protocol.stream_type().map(Box::new))))
    }

    #[inline]
    fn into_http<B>(self, wrap: impl FnOnce(Bytes) -> B) -> Response<B> {
        let (content_type, body) = self.0.responder.problems.body(&self);
        let (status, headers) = (self.status(), self.headers(Some(content_type)));
        self.into_parts(status, headers, wrap(body))
    }

    #[inline]
    fn into_parts<B>(self, status: StatusCode, headers: HeaderMap, body: B) -> Response<B> {
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        response.extensions_mut().insert(self);
        response
    }

    /// The status and metadata of a gRPC call, as trailers or as a response with no body.
    pub(crate) fn grpc_headers(&self, content_type: Option<HeaderValue>) -> HeaderMap {
        let mut headers = self.headers(content_type);
        grpc::write_status(&mut headers, self.cause(), self.0.wait);
        headers
    }

    /// The headers that all protocols have.
    fn headers(&self, content_type: Option<HeaderValue>) -> HeaderMap {
        let (responder, report) = (&self.0.responder, self.known_report());
        let mut headers = responder.headers.of_refusal(
            report,
            [self.retry_after_seconds().map(decimal), content_type, Some(NO_STORE)],
        );
        if let Some(date) = self.0.lock_ends {
            responder.headers.write_reset(date, &mut headers);
        }
        if let Some(report) = report {
            responder.write_custom(report, &mut headers);
        }
        headers
    }
}

/// A Layer's refusal, which stays this small until it is sent. A stream's has the reply's content type.
pub(crate) struct Rejection(Option<(Refusal, Protocol, Option<Box<HeaderValue>>)>);

impl Rejection {
    #[inline(never)]
    pub(crate) fn send<B>(&mut self) -> Response<ResponseBody<B>> {
        let (refusal, protocol, stream_type) = self.0.take().expect("polled after completion");
        let (cause, wait, stream_type) =
            (refusal.cause(), refusal.0.wait, stream_type.map(|it| *it));
        let (status, headers, body) = match protocol {
            Protocol::Http => return refusal.into_http(ResponseBody::refusal),
            // hyper's HTTP/2 server would send the body.
            Protocol::Head => {
                let mut response = refusal.into_http(|body| body.len());
                let length = *response.body();
                response.headers_mut().insert(CONTENT_LENGTH, length.into());
                return response.map(|_| ResponseBody::default());
            }
            Protocol::Grpc | Protocol::GrpcWeb | Protocol::GrpcWebText => {
                (StatusCode::OK, refusal.grpc_headers(stream_type), Bytes::new())
            }
            Protocol::Connect => {
                let status = cause.wording().grpc.http_status().try_into().expect("it is a status");
                let headers = refusal.headers(Some(HeaderValue::from_static("application/json")));
                (status, headers, grpc::connect_error(cause, wait).into())
            }
            Protocol::ConnectProtoStream | Protocol::ConnectJsonStream => {
                let frame = grpc::connect_end_of_stream(&grpc::connect_error(cause, wait));
                (StatusCode::OK, refusal.headers(stream_type), frame.into())
            }
        };
        refusal.into_parts(status, headers, ResponseBody::refusal(body))
    }
}

impl<B: From<Bytes>> From<Refusal> for Response<B> {
    fn from(mut refusal: Refusal) -> Self {
        // Whoever made it, a handler is sending it, and outer Layers keep their charge.
        refusal.0.from_layer = false;
        refusal.into_http(B::from)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refusal {
    fn into_response(self) -> axum::response::Response {
        self.into()
    }
}

#[cfg(feature = "tonic")]
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        Self::from_header_map(&refusal.grpc_headers(None)).expect("the headers have a status")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause().wording().title)?;
        if let Some(detail) = self.limit_name().or(self.0.mistake.as_deref()) {
            write!(f, " ({detail})")?;
        }
        match self.retry_after_seconds() {
            Some(seconds) => write!(f, "; retry after {seconds} s"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refusal")
            .field("cause", &self.cause())
            .field("limit", &self.limit_name())
            .field("mistake", &self.0.mistake)
            .field("retry_after", &self.retry_after())
            .field("request_id", &self.request_id())
            .finish()
    }
}

impl Error for Refusal {}
