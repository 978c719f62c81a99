//! The response body of the limiting Layers.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

/// Work that outlasts the response head. It is dropped when the body ends, fails or is dropped.
pub(crate) trait BodyGuard: Send + Sync {
    fn on_trailers(&mut self, trailers: &HeaderMap);
}

pin_project! {
    /// The inner service's body, or the body of a refusal.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Inner {
            #[pin]
            body: B,
            guard: Option<Box<dyn BodyGuard>>,
        },
        Refusal { unsent: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(crate) fn inner(body: B, guard: Option<Box<dyn BodyGuard>>) -> Self {
        Self { kind: Kind::Inner { body, guard } }
    }

    pub(crate) fn refusal(bytes: Bytes) -> Self {
        Self { kind: Kind::Refusal { unsent: bytes } }
    }
}

/// An empty body, for Layers such as CORS that answer by themselves.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            KindProjection::Inner { body, guard } => {
                let frame = ready!(body.poll_frame(cx));
                match &frame {
                    Some(Ok(frame)) => {
                        if let Some(trailers) = frame.trailers_ref()
                            && let Some(mut guard) = guard.take()
                        {
                            guard.on_trailers(trailers);
                        }
                    }
                    None | Some(Err(_)) => *guard = None,
                }
                Poll::Ready(frame)
            }
            KindProjection::Refusal { unsent } if unsent.is_empty() => Poll::Ready(None),
            KindProjection::Refusal { unsent } => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(unsent)))))
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Inner { body, .. } => body.is_end_stream(),
            Kind::Refusal { unsent } => unsent.is_empty(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Inner { body, .. } => body.size_hint(),
            Kind::Refusal { unsent } => SizeHint::with_exact(unsent.len() as u64),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
