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

use crate::util::unwind::DropOnPanic;

/// Work that outlasts the response head. It is dropped when the body ends, fails or is dropped.
pub(crate) trait BodyGuard: Send + Sync {
    /// Is called before each frame goes out, and before the end. If it returns trailers, they end
    /// the body in that frame's place.
    fn on_frame(&mut self, trailers: Option<&HeaderMap>) -> Option<HeaderMap>;
}

pin_project! {
    /// The inner service's body, or the body of a refusal.
    ///
    /// A Layer outside a limiting one gets this in place of the inner body's type. If the compiler
    /// reports a type mismatch there, see [how to write that Layer](crate::guide::servers#a-type-mismatch-with-responsebody).
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // One thin pointer, since every response is moved several times at this size.
        extra: Option<Box<Extra>>,
    }
}

/// A [`BodyGuard`], ready to go on a body.
pub(crate) struct Guard(Box<Extra>);

impl Guard {
    pub(crate) fn new(guard: impl BodyGuard + 'static) -> Self {
        Self(Box::new(Extra::Guard(Box::new(guard))))
    }
}

enum Extra {
    Guard(Box<dyn BodyGuard>),
    Refusal(Bytes),
}

impl<B> ResponseBody<B> {
    #[inline(always)]
    pub(crate) fn new(body: B, guard: Option<Guard>) -> Self {
        Self { inner: Some(body), extra: guard.map(|Guard(extra)| extra) }
    }

    pub(crate) fn refusal(bytes: Bytes) -> Self {
        Self { inner: None, extra: (!bytes.is_empty()).then(|| Box::new(Extra::Refusal(bytes))) }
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
        let mut this = self.project();
        let Some(mut body) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(match this.extra.take().map(|extra| *extra) {
                Some(Extra::Refusal(bytes)) => Some(Ok(Frame::data(bytes))),
                _ => None,
            });
        };
        let frame = ready!(DropOnPanic::during(this.extra, || body.as_mut().poll_frame(cx)));
        if let Some(Extra::Guard(guard)) = this.extra.as_deref_mut() {
            let last = frame.as_ref().and_then(|frame| frame.as_ref().ok());
            if let Some(trailers) = guard.on_frame(last.and_then(Frame::trailers_ref)) {
                this.inner.set(None);
                *this.extra = None;
                return Poll::Ready(Some(Ok(Frame::trailers(trailers))));
            }
            // Before the last bytes go out, so that the caller's next request finds it all settled. The
            // inner body goes too, since it may hold a meter.
            if !last.is_some_and(Frame::is_data) || body.is_end_stream() {
                this.inner.set(None);
                *this.extra = None;
            }
        }
        Poll::Ready(frame)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.extra.is_none(), B::is_end_stream)
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.inner, self.extra.as_deref()) {
            (Some(body), _) => body.size_hint(),
            (None, Some(Extra::Refusal(bytes))) => SizeHint::with_exact(bytes.len() as u64),
            (None, _) => SizeHint::with_exact(0),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
