//! Bodies that can be sent again, those that cannot, and refusals that never end.

use std::{
    pin::Pin,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    task::{Context, Poll},
};

use futures_util::{Stream, StreamExt, stream};
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};

use super::*;

type Piece = Result<Frame<Bytes>, &'static str>;

/// A stream, which may claim to know its length.
struct Pieces(Pin<Box<dyn Stream<Item = Piece> + Send>>, Option<u64>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        self.0.poll_next_unpin(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.1.map(SizeHint::with_exact).unwrap_or_default()
    }
}

fn data(bytes: impl Into<Bytes>) -> Piece {
    Ok(Frame::data(bytes.into()))
}

fn trailers() -> Piece {
    Ok(Frame::trailers(HeaderMap::from_iter([(http::header::ETAG, "x".parse().unwrap())])))
}

/// The length of each copy of `body` that reaches an API which always refuses, and whether it had trailers.
async fn copies_sent<B>(body: B) -> Vec<Result<(usize, bool), B::Error>>
where
    B: http_body::Body<Error: Send> + Send + 'static,
{
    let (copies, mut received) = tokio::sync::mpsc::unbounded_channel();
    let api = service_fn(move |request: Request<Body<B>>| {
        let copies = copies.clone();
        async move {
            let body = request.into_body().collect().await;
            _ = copies.send(
                body.map(|body| (body.trailers().is_some(), body.to_bytes().len()))
                    .map(|(a, b)| (b, a)),
            );
            Ok::<_, Infallible>(answer(429, &[""; 0]))
        }
    });
    let client = polite().retries(1).build().unwrap().layer(api);
    assert_eq!(client.oneshot(Request::new(body)).await.unwrap().status(), 429);
    std::iter::from_fn(|| received.try_recv().ok()).collect()
}

#[tokio::test(start_paused = true)]
async fn body_in_memory_or_small_and_of_known_length_is_sent_again() {
    assert_eq!(
        copies_sent(Full::<Bytes>::from(vec![0; 20 << 20])).await,
        [Ok((20 << 20, false)); 2]
    );
    let pieces = stream::iter([data("ab"), data("c"), trailers()]);
    assert_eq!(copies_sent(Pieces(pieces.boxed(), Some(3))).await, [Ok((3, true)); 2]);
}

#[tokio::test(start_paused = true)]
async fn body_that_cannot_be_replayed_is_sent_once_and_whole() {
    let unknown = stream::iter([data("ab"), data("c")]);
    assert_eq!(copies_sent(Pieces(unknown.boxed(), None)).await, [Ok((3, false))]);
    let large = stream::repeat_with(|| data(vec![0; 1 << 10])).take(2 << 10);
    assert_eq!(copies_sent(Pieces(large.boxed(), Some(2 << 20))).await, [Ok((2 << 20, false))]);
    let broken = stream::iter([data("ab"), Err("disk")]);
    assert_eq!(copies_sent(Pieces(broken.boxed(), Some(3))).await, [Err("disk")]);
}

async fn refusal_with(body: impl Stream<Item = Piece> + Send + 'static) -> Body<Pieces> {
    let body = Arc::new(Mutex::new(Some(Pieces(body.boxed(), None))));
    let api = service_fn(move |_| {
        let body = body.lock().unwrap().take().unwrap();
        async { Ok::<_, Infallible>(answer(429, &[""; 0]).map(|_| body)) }
    });
    polite().retries(0).build().unwrap().layer(api).oneshot(request()).await.unwrap().into_body()
}

#[tokio::test(start_paused = true)]
async fn endless_refusal_is_read_up_to_64_kib() {
    for size in [0, 1_024] {
        let read = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&read);
        let endless =
            stream::repeat_with(move || data(vec![counter.fetch_add(1, SeqCst) as u8; size]));
        let mut body = refusal_with(endless).await;
        assert_eq!(read.load(SeqCst), if size == 0 { 4_097 } else { 65 });
        for piece in 0..200 {
            assert_eq!(
                body.frame().await.unwrap().unwrap().into_data().unwrap(),
                vec![piece; size]
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_refusal_is_waited_for_a_second_and_loses_nothing() {
    let slow = stream::iter([data("a"), data("b"), data("c"), trailers()]).then(async |piece| {
        tokio::time::sleep(Duration::from_millis(700)).await;
        piece
    });
    let start = Instant::now();
    let body = refusal_with(slow).await;
    assert_eq!(
        (start.elapsed(), body.size_hint().lower(), body.is_end_stream()),
        (SECOND, 1, false)
    );
    let body = body.collect().await.unwrap();
    assert_eq!((body.trailers().is_some(), body.to_bytes()), (true, "abc".into()));
}

#[tokio::test(start_paused = true)]
async fn refusal_that_breaks_off_gives_its_bytes_and_then_its_error() {
    let mut body = refusal_with(stream::iter([data("a"), Err("reset")])).await;
    assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "a");
    assert_eq!(body.frame().await.unwrap().unwrap_err(), "reset");
}
