//! Accepting connections, and stopping without cutting an answer short.

use std::convert::Infallible;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use oxteam_base::stream::TICK;
use oxteam_base::{Error, Result};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::model::Model;
use crate::options::Options;
use crate::routes::{Service, too_many_connections};

/// The most connections beyond the limit that wait to be told so, and for how long they do.
const REFUSED_CONNECTIONS: usize = 64;
const REFUSAL_TIME: Duration = Duration::from_secs(1);
const BACKLOG: i32 = 4096;
/// At a stop, a client that has just connected gets this long to start its request.
const FIRST_BYTE_TIME: Duration = Duration::from_millis(250);
/// The most bytes of a request's head.
const MAX_HEAD: usize = 64 << 10;

/// A socket that listens. Clients wait in its queue until it [runs](Self::run).
pub struct Server(std::net::TcpListener);

impl Server {
    /// Port 0 takes any that is free.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let listen = || {
            let address = (host, port)
                .to_socket_addrs()?
                .next()
                .ok_or(std::io::ErrorKind::AddrNotAvailable)?;
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG).map(|()| Self(socket.into()))
        };
        listen().map_err(|error| {
            Error::from(error).context(format!("cannot listen on --host {host} and --port {port}"))
        })
    }

    /// Where it listens.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.0.local_addr()?)
    }

    /// Serves until `stops` returns true, and then answers the requests that are under way.
    pub fn run(
        self,
        model: Arc<dyn Model>,
        options: Options,
        mut stops: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(options.threads).max_blocking_threads(options.threads);
        let runtime = runtime.thread_name("server").enable_all().build()?;
        let service = Arc::new(Service::new(model, options)?);
        runtime.block_on(async {
            let (listener, graceful) = (TcpListener::from_std(self.0)?, GracefulShutdown::new());
            let places = [service.options.max_connections, REFUSED_CONNECTIONS]
                .map(|it| Arc::new(Semaphore::new(it)));
            while !stops() {
                match timeout(TICK, listener.accept()).await {
                    Ok(Ok((stream, _))) => serve(stream, &service, &places, &graceful),
                    // The process may be out of descriptors, until some connection closes.
                    Ok(Err(_)) => sleep(TICK).await,
                    Err(_) => {}
                }
            }
            // Closing the socket would reset the connections that wait in its queue.
            let queued = listener.into_std()?;
            let streams =
                Vec::from_iter(queued.incoming().map_while(|it| it.ok()).take(BACKLOG as usize));
            drop(queued);
            for stream in streams {
                if let Ok(stream) =
                    stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
                {
                    serve(stream, &service, &places, &graceful);
                }
            }
            sleep(FIRST_BYTE_TIME).await;
            let (ended, limit) = (graceful.shutdown(), service.options.timeout);
            if timeout(limit, ended).await.is_err() {
                tracing::warn!(
                    "some clients had not finished {limit:?} after the stop, and were cut off"
                );
            }
            Ok(())
        })
    }
}

/// `places` has those for connections that are served, and those for connections that are refused.
fn serve(
    stream: TcpStream,
    service: &Arc<Service>,
    places: &[Arc<Semaphore>; 2],
    graceful: &GracefulShutdown,
) {
    let (socket, limit) = (SockRef::from(&stream), service.options.timeout);
    // These fail only if the client has already left.
    let _ = socket.set_tcp_nodelay(true);
    // It ends a connection whose client takes no more of its answer.
    #[cfg(target_os = "linux")]
    let _ = socket.set_tcp_user_timeout(Some(limit));
    let (mut http, io) = (http1::Builder::new(), TokioIo::new(stream));
    http.timer(TokioTimer::new())
        .header_read_timeout(limit)
        .max_header_size(MAX_HEAD)
        .half_close(true);

    if let Ok(place) = Arc::clone(&places[0]).try_acquire_owned() {
        let service = Arc::clone(service);
        let answer = move |request| {
            let answer = Arc::clone(&service).answer(request);
            async { Ok::<_, Infallible>(answer.await) }
        };
        let connection = graceful.watch(http.serve_connection(io, service_fn(answer)));
        tokio::spawn(async move { (connection.await, drop(place)) });
    } else if let Ok(place) = Arc::clone(&places[1]).try_acquire_owned() {
        let refuse = service_fn(|_| async { Ok::<_, Infallible>(too_many_connections()) });
        let connection = timeout(REFUSAL_TIME, http.keep_alive(false).serve_connection(io, refuse));
        tokio::spawn(async move { (connection.await, drop(place)) });
    }
}
