//! A body that can be read ahead, and still be read whole.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::{Frame, SizeHint};

/// What a frame counts as at least, so that endless empty ones reach a limit too.
const MIN_FRAME_COST: usize = 16;

/// The body of requests and responses that pass through a [`PoliteLayer`](super::PoliteLayer).
/// It gives the same bytes, trailers and errors as the body `B` that it stands for.
pub struct Body<B: http_body::Body> {
    chunks: VecDeque<Bytes>,
    rest: Rest<B>,
}

/// What comes after the chunks.
enum Rest<B: http_body::Body> {
    Unread(Pin<Box<B>>),
    Trailers(Box<HeaderMap>),
    Error(Box<B::Error>),
    Nothing,
}

impl<B: http_body::Body> Body<B> {
    pub(super) fn new(body: B) -> Self {
        let rest = if body.is_end_stream() { Rest::Nothing } else { Rest::Unread(Box::pin(body)) };
        Self { chunks: VecDeque::new(), rest }
    }

    /// Reads to the end, or until it has more than `limit` bytes. Cancelling it loses nothing.
    pub(super) async fn read_ahead(&mut self, limit: usize) {
        let mut cost = 0;
        while let Rest::Unread(body) = &mut self.rest
            && cost <= limit
        {
            let frame = poll_fn(|cx| poll_bytes(body.as_mut(), cx)).await;
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(chunk))) => {
                    cost += chunk.len().max(MIN_FRAME_COST);
                    self.chunks.push_back(chunk);
                    if body.is_end_stream() {
                        self.rest = Rest::Nothing;
                    }
                }
                Some(Ok(Err(other))) => {
                    self.rest =
                        other.into_trailers().map(Box::new).map_or(Rest::Nothing, Rest::Trailers);
                }
                Some(Err(error)) => self.rest = Rest::Error(Box::new(error)),
                None => self.rest = Rest::Nothing,
            }
        }
    }

    /// Up to `limit` of the bytes that have been read ahead.
    pub(super) fn head(&self, limit: usize) -> Vec<u8> {
        self.chunks.iter().flatten().copied().take(limit).collect()
    }

    /// `None` unless all of it has been read ahead.
    pub(super) fn try_clone(&self) -> Option<Self> {
        let rest = match &self.rest {
            Rest::Nothing => Rest::Nothing,
            Rest::Trailers(trailers) => Rest::Trailers(trailers.clone()),
            Rest::Unread(_) | Rest::Error(_) => return None,
        };
        Some(Self { chunks: self.chunks.clone(), rest })
    }
}

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

fn poll_bytes<B: http_body::Body>(body: Pin<&mut B>, cx: &mut Context<'_>) -> Polled<B::Error> {
    body.poll_frame(cx)
        .map_ok(|frame| frame.map_data(|mut data| data.copy_to_bytes(data.remaining())))
}

impl<B: http_body::Body> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Error> {
        if let Some(chunk) = self.chunks.pop_front() {
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        if let Rest::Unread(body) = &mut self.rest {
            return poll_bytes(body.as_mut(), cx);
        }
        Poll::Ready(match std::mem::replace(&mut self.rest, Rest::Nothing) {
            Rest::Trailers(trailers) => Some(Ok(Frame::trailers(*trailers))),
            Rest::Error(error) => Some(Err(*error)),
            Rest::Unread(_) | Rest::Nothing => None,
        })
    }

    fn is_end_stream(&self) -> bool {
        self.chunks.is_empty()
            && match &self.rest {
                Rest::Unread(body) => body.is_end_stream(),
                rest => matches!(rest, Rest::Nothing),
            }
    }

    fn size_hint(&self) -> SizeHint {
        let read = SizeHint::with_exact(self.chunks.iter().map(|chunk| chunk.len() as u64).sum());
        match &self.rest {
            Rest::Unread(body) => read + body.size_hint(),
            // With an exact length, a body that broke off could be sent as if it were whole.
            Rest::Error(_) => read + SizeHint::new(),
            Rest::Trailers(_) | Rest::Nothing => read,
        }
    }
}

/// An empty body, which Layers that follow redirects need.
impl<B: http_body::Body> Default for Body<B> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), rest: Rest::Nothing }
    }
}

impl<B: http_body::Body> fmt::Debug for Body<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
