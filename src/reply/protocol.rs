//! Which protocol a request speaks, and so what its refusal must look like.

use http::{HeaderName, HeaderValue, Method, header::CONTENT_TYPE};

use super::grpc;
use crate::{key::RequestHead, util::header_scan};

#[derive(Clone, Copy)]
pub(crate) enum Protocol {
    Http,
    Head,
    Grpc,
    GrpcWeb,
    GrpcWebText,
    Connect,
    ConnectProtoStream,
    ConnectJsonStream,
}

impl Protocol {
    #[inline]
    pub(crate) fn of(request: RequestHead<'_>) -> Self {
        static NAMES: [HeaderName; 2] =
            [CONTENT_TYPE, HeaderName::from_static("connect-protocol-version")];
        let (content_type, connect) =
            header_scan::lines_of_both(request.headers(), &NAMES[0], &NAMES[1]);
        if let Some(protocol) = content_type.first().and_then(Self::of_content_type) {
            return protocol;
        }
        let has_connect_query = |query: &str| query.split('&').any(|pair| pair == "connect=v1");
        if request.method() == Method::HEAD {
            Self::Head
        } else if connect.first().is_some() || request.uri().query().is_some_and(has_connect_query)
        {
            Self::Connect
        } else {
            Self::Http
        }
    }

    fn of_content_type(content_type: &HeaderValue) -> Option<Self> {
        let starts = |prefix: &str| {
            let start = content_type.as_bytes().get(..prefix.len());
            start.is_some_and(|start| start.eq_ignore_ascii_case(prefix.as_bytes()))
        };
        if grpc::is_grpc(content_type) {
            Some(match () {
                () if starts("application/grpc-web-text") => Self::GrpcWebText,
                () if starts("application/grpc-web") => Self::GrpcWeb,
                () => Self::Grpc,
            })
        } else if starts("application/connect+json") {
            Some(Self::ConnectJsonStream)
        } else {
            starts("application/connect+").then_some(Self::ConnectProtoStream)
        }
    }

    /// Returns the content type of a stream's reply. Other replies have one of their own.
    pub(super) fn stream_type(self) -> Option<HeaderValue> {
        Some(HeaderValue::from_static(match self {
            Self::Http | Self::Head | Self::Connect => return None,
            Self::Grpc => "application/grpc",
            Self::GrpcWeb => "application/grpc-web",
            Self::GrpcWebText => "application/grpc-web-text",
            Self::ConnectProtoStream => "application/connect+proto",
            Self::ConnectJsonStream => "application/connect+json",
        }))
    }
}
