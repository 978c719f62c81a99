//! How a call has gone, in HTTP's terms whichever protocol it spoke.

use http::{HeaderMap, HeaderName, Response, StatusCode, header::CONTENT_TYPE};

use super::grpc::{self, GrpcCode, is_grpc};
use crate::util::header_scan::{self, Lines};

/// An HTTP status, or the one that a gRPC status stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Status(pub(crate) u16);

impl Status {
    pub(crate) const UNAUTHORIZED: Self = Self(401);
    pub(crate) const SERVER_ERROR: Self = Self(500);

    /// `None` if a gRPC call has begun, and its status will come in the trailers.
    ///
    /// It goes by the response alone: tonic answers in gRPC whatever content type was sent.
    #[inline(always)]
    pub(crate) fn of<B>(response: &Response<B>) -> Option<Self> {
        static NAMES: [HeaderName; 2] = [CONTENT_TYPE, grpc::STATUS];
        let plain = Some(Self(response.status().as_u16()));
        match header_scan::lines_of_both(response.headers(), &NAMES[0], &NAMES[1]) {
            (Lines::None, Lines::None) => plain,
            (Lines::One(content_type), Lines::None) if !is_grpc(content_type) => plain,
            _ => Self::of_possible_grpc(response.status(), response.headers()),
        }
    }

    #[inline(never)]
    fn of_possible_grpc(status: StatusCode, headers: &HeaderMap) -> Option<Self> {
        let is_grpc = || headers.get(CONTENT_TYPE).is_some_and(is_grpc);
        match (status, Self::of_trailers(headers)) {
            (StatusCode::OK, None) if is_grpc() => None,
            (StatusCode::UNAUTHORIZED, _) | (_, None) => Some(Self(status.as_u16())),
            (_, trailers_only) => trailers_only,
        }
    }

    pub(crate) fn of_trailers(trailers: &HeaderMap) -> Option<Self> {
        GrpcCode::of(trailers).map(|code| Self(code.http_status()))
    }

    /// An error that is no gRPC status is the server's own failure.
    pub(crate) fn of_error<E: 'static>(error: &E) -> Self {
        let trailers = grpc::error_trailers(error);
        trailers.as_ref().and_then(Self::of_trailers).unwrap_or(Self::SERVER_ERROR)
    }

    /// A 304 is not one, since it stands for the resource itself.
    pub(crate) fn is_redirect(self) -> bool {
        matches!(self.0, 301..=303 | 307 | 308)
    }

    pub(crate) fn is_success(self) -> bool {
        (200..300).contains(&self.0)
    }
}
