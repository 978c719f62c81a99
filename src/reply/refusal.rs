//! A refused request, and its forms on the wire.

use std::{error::Error, fmt, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
};

use super::{Cause, Report, Responder, decimal::decimal, grpc};
use crate::{
    key::RequestHead,
    layer::request_id::RequestId,
    limiter::Allowance,
    reply::ResponseBody,
    util::{
        header_scan,
        time::{Micros, whole_seconds},
    },
};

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
        let form = match Protocol::of(request) {
            Protocol::Http => Form::Http,
            Protocol::Head => Form::Head,
            _ => Form::Grpc(Box::new(request.headers()[CONTENT_TYPE].clone())),
        };
        Rejection(Some((self, form)))
    }

    /// A Layer's answer to a request whose handler may have run.
    pub(crate) fn in_place_of_response(self, protocol: Protocol) -> Rejection {
        let grpc = |content_type| Form::Grpc(Box::new(HeaderValue::from_static(content_type)));
        let form = match protocol {
            Protocol::Http => Form::Http,
            Protocol::Head => Form::Head,
            Protocol::Grpc => grpc("application/grpc"),
            Protocol::GrpcWeb => grpc("application/grpc-web"),
            Protocol::GrpcWebText => grpc("application/grpc-web-text"),
        };
        Rejection(Some((self, form)))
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

    pub(crate) fn grpc_headers(&self) -> HeaderMap {
        let mut headers = self.headers(None);
        grpc::write_status(&mut headers, self.cause(), self.0.wait);
        headers
    }

    /// The headers that both protocols have.
    fn headers(&self, content_type: Option<HeaderValue>) -> HeaderMap {
        let (responder, report) = (&self.0.responder, self.known_report());
        let mut headers = responder
            .headers
            .of_refusal(report, [self.retry_after_seconds().map(decimal), content_type]);
        if let Some(report) = report {
            responder.write_custom(report, &mut headers);
        }
        headers
    }
}

/// A Layer's refusal, which stays this small until it is sent.
pub(crate) struct Rejection(Option<(Refusal, Form)>);

enum Form {
    Http,
    Head,
    /// It has the reply's content type.
    Grpc(Box<HeaderValue>),
}

/// What a request's reply must look like, in a form that is cheap to keep.
#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Http,
    Head,
    Grpc,
    GrpcWeb,
    GrpcWebText,
}

impl Protocol {
    #[inline]
    pub(crate) fn of(request: RequestHead<'_>) -> Self {
        static NAME: HeaderName = CONTENT_TYPE;
        match header_scan::first_line(request.headers(), &NAME).filter(|it| grpc::is_grpc(it)) {
            Some(content_type) => match content_type.as_bytes().get("application/grpc".len()..) {
                Some([b'-', _, _, _, b'-', ..]) => Self::GrpcWebText,
                Some([b'-', ..]) => Self::GrpcWeb,
                _ => Self::Grpc,
            },
            None if request.method() == Method::HEAD => Self::Head,
            None => Self::Http,
        }
    }
}

impl Rejection {
    #[inline(never)]
    pub(crate) fn send<B>(&mut self) -> Response<ResponseBody<B>> {
        match self.0.take().expect("polled after completion") {
            (refusal, Form::Http) => refusal.into_http(ResponseBody::refusal),
            // hyper's HTTP/2 server would send the body.
            (refusal, Form::Head) => {
                let mut response = refusal.into_http(|body| body.len());
                let length = *response.body();
                response.headers_mut().insert(CONTENT_LENGTH, length.into());
                response.map(|_| ResponseBody::default())
            }
            (refusal, Form::Grpc(content_type)) => {
                let mut headers = refusal.grpc_headers();
                headers.insert(CONTENT_TYPE, *content_type);
                refusal.into_parts(StatusCode::OK, headers, ResponseBody::default())
            }
        }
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
        Self::from_header_map(&refusal.grpc_headers()).expect("the headers have a status")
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
