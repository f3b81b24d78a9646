//! The built-in client of S3. Every run here has a server on loopback as its endpoint, and keys of
//! its own. The ignored tests need MinIO: `OXTEAM_MINIO=PATH cargo test --test e2e -- --ignored s3::`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};

use crate::http::Server;
use crate::launchers::OPEN_MPI;
use crate::periods::{Kind::*, *};
use crate::remote::{STEADY, steady_folder, with_own_temp};
use crate::support::*;

const KEY: &str = "test-key";
const SECRET: &str = "test/secret+of=the-key";
const HOUR: Duration = Duration::from_secs(3600);
/// Every character in it means something in a URL or a shell.
const RUN: &str = "a b+c%20?d#é&$(x)";

/// The folder, with nothing left to the machine's own settings.
fn reaching(folder: &Folder, scheme: &str, port: u16) -> Folder {
    let endpoint = &*format!("{scheme}://127.0.0.1:{port}").leak();
    folder.with_env(&[
        ("AWS_ENDPOINT_URL_S3", endpoint),
        ("AWS_ACCESS_KEY_ID", KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_SESSION_TOKEN", ""),
        ("AWS_REGION", "us-east-1"),
        ("AWS_CA_BUNDLE", ""),
        ("NO_PROXY", "127.0.0.1"),
        ("no_proxy", "127.0.0.1"),
    ])
}

/// Serves each connection on a thread, and returns the port.
fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> u16 {
    let (listener, serve) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(serve));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (stream, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
            std::thread::spawn(move || serve(stream));
        }
    });
    port
}

/// An error whose message repeats the request, as some servers' do.
fn refuse(mut stream: &TcpStream, status: &str, code: &str, request: &[u8]) {
    let request = String::from_utf8_lossy(request);
    let line = request.lines().next().unwrap_or_default();
    let body = format!("<Error><Code>{code}</Code><Message>{line}</Message></Error>");
    let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}", body.len());
    let _ = write!(stream, "{head}\r\n\r\n{body}");
}

fn refusing(status: &'static str, code: &'static str) -> u16 {
    listen(move |mut stream| {
        let mut request = vec![0; 1 << 16];
        let count = stream.read(&mut request).unwrap_or(0);
        refuse(&stream, status, code, &request[..count]);
    })
}

#[test]
fn a_refusal_says_what_to_do_and_shows_no_secret() {
    let folder = Folder::with_rows(20);
    let moved = "301 Moved\r\nx-amz-bucket-region: eu-west-1";
    for (status, code, advice) in [
        ("403 Forbidden", "AccessDenied", "check AWS_ACCESS_KEY_ID"),
        ("404 Not Found", "NoSuchBucket", "create it"),
        (moved, "PermanentRedirect", "is in eu-west-1, which storage.s3_region"),
        ("503 Slow Down", "SlowDown", "gave up after storage.timeout"),
    ] {
        let folder = reaching(&folder, "http", refusing(status, code))
            .with_env(&[("AWS_SESSION_TOKEN", "session-token")]);
        let outcome = folder.train(&["trainer.output=s3://bucket/run", "storage.timeout=0.5"]);
        outcome.fails(1, &["trainer.output", "s3://bucket/run", "127.0.0.1", code, advice]);
        for secret in [SECRET, "session-token", "Signature"] {
            assert!(!outcome.stderr.contains(secret), "{}", outcome.stderr);
        }
    }
    let folder = reaching(&folder, "http", refusing("403 Forbidden", "AccessDenied"));
    for (path, saying) in [("s3://a@b/run", "names no bucket"), ("s3://b/../c", "`..`")] {
        folder.train(&[&format!("trainer.output={path}")]).fails(2, &[saying]);
    }
}

#[test]
fn a_signal_ends_the_wait_for_a_server_that_says_nothing() {
    let has_asked = Arc::new(AtomicBool::new(false));
    let asked = Arc::clone(&has_asked);
    let port = listen(move |mut stream| {
        asked.store(true, SeqCst);
        let _ = stream.read_to_end(&mut Vec::new());
    });
    let folder = reaching(&Folder::with_rows(20), "http", port);
    let running = folder.start("train", "run.toml", &["dataset.files=s3://bucket/rows"]);
    wait_until("the request", || has_asked.load(SeqCst));
    running.signal("TERM").fails(1, &["cancelled"]);
}

struct Minio {
    _running: Running,
    port: u16,
    bucket: Bucket,
    agent: ureq::Agent,
}

impl Minio {
    /// It keeps its objects in the folder, and speaks TLS if that has `certs`.
    fn launch(folder: &Folder) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = Command::new(std::env::var("OXTEAM_MINIO").expect("set OXTEAM_MINIO"));
        command.env_clear().env("HOME", folder.path("")).envs([
            ("MINIO_ROOT_USER", KEY),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
            ("MINIO_CALLHOME_ENABLE", "off"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        let address = format!("127.0.0.1:{port}");
        let words = ["server", "--quiet", "--address", &address, "--certs-dir", "certs", "minio"];
        let mut running = folder.launch(command, &words);
        wait_until("MinIO", || TcpStream::connect(&address).is_ok() || running.has_ended());
        assert!(!running.has_ended(), "{}", running.log());
        let url = format!("http://{address}").parse().unwrap();
        let bucket = Bucket::new(url, UrlStyle::Path, "bucket", "us-east-1").unwrap();
        let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
        Self { _running: running, port, bucket, agent }
    }

    fn start(folder: &Folder) -> Self {
        let this = Self::launch(folder);
        let url = this.bucket.create_bucket(&keys()).sign(HOUR);
        wait_until("the bucket", || this.agent.put(url.as_str()).send_empty().is_ok());
        this
    }

    fn put(&self, key: &str, bytes: impl AsRef<[u8]>) {
        let url = self.bucket.put_object(Some(&keys()), key).sign(HOUR);
        self.agent.put(url.as_str()).send(bytes.as_ref()).unwrap();
    }

    fn get(&self, key: &str) -> Vec<u8> {
        let url = self.bucket.get_object(Some(&keys()), key).sign(HOUR);
        let mut body = self.agent.get(url.as_str()).call().unwrap().into_body();
        body.with_config().read_to_vec().unwrap()
    }

    fn list(&self, prefix: &str) -> Vec<String> {
        let keys = keys();
        let mut list = self.bucket.list_objects_v2(Some(&keys));
        list.with_prefix(prefix);
        let answer = self.agent.get(list.sign(HOUR).as_str()).call().unwrap();
        let page = ListObjectsV2::parse_response(&answer.into_body().read_to_string().unwrap());
        page.unwrap().contents.into_iter().map(|object| object.key).collect()
    }

    fn joined(&self, prefix: &str) -> Vec<u8> {
        self.list(prefix).iter().flat_map(|key| self.get(key)).collect()
    }

    /// A port that leads here, past a function that sees each piece of a request.
    fn behind(&self, fault: impl Fn(&str) -> Fault + Send + Sync + 'static) -> u16 {
        let port = self.port;
        listen(move |client| {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let (mut piece, room) = (vec![0; 1 << 16], AtomicUsize::new(usize::MAX));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let mut answer = vec![0; 1 << 16];
                    while let Ok(count @ 1..) = (&server).read(&mut answer) {
                        let passed = count.min(room.load(SeqCst));
                        room.fetch_sub(passed, SeqCst);
                        if (&client).write_all(&answer[..passed]).is_err() || passed < count {
                            break;
                        }
                    }
                    let _ = client.shutdown(Shutdown::Both);
                });
                while let Ok(count @ 1..) = (&client).read(&mut piece) {
                    let line = String::from_utf8_lossy(&piece[..count.min(1024)]).into_owned();
                    let is_head = line.lines().next().is_some_and(|it| it.ends_with(" HTTP/1.1"));
                    match if is_head { fault(&line) } else { Fault::None } {
                        Fault::None => {}
                        Fault::CutsAnswer(bytes) => room.store(bytes, SeqCst),
                        Fault::Busy => {
                            refuse(&client, "503 Slow Down", "SlowDown", b"");
                            break;
                        }
                        Fault::Stalls => {
                            let _ = (&client).read_to_end(&mut Vec::new());
                            break;
                        }
                    }
                    let _ = (&server).write_all(&piece[..count]);
                }
                let _ = server.shutdown(Shutdown::Both);
            });
        })
    }
}

enum Fault {
    None,
    Busy,
    CutsAnswer(usize),
    Stalls,
}

fn keys() -> Credentials {
    Credentials::new(KEY, SECRET)
}

#[test]
#[ignore = "needs MinIO"]
fn a_run_survives_a_flaky_network_and_a_kill_within_a_multipart_upload() {
    let folder = steady_folder();
    let minio = Minio::start(&folder);
    // With its state, the table is 19 MB, which is three parts.
    let large =
        [r#"model.tables=[{ name = "emb", dim = 3, rows = 800000 }]"#, "dump.converter=gzip"];
    let expected = folder.train(&[&STEADY[..], &large, &["trainer.output=out"]].concat()).report();
    minio.put("in/data.txt", folder.read("data.txt"));
    minio.put("in/_SUCCESS", "");
    let output = format!("trainer.output=s3://bucket/{RUN}");
    let run = [&STEADY[..], &large, &[&output, "dataset.files=s3://bucket/in"]].concat();

    let (has_stalled, requests) = (Arc::new(AtomicBool::new(false)), AtomicUsize::new(0));
    let (stalled, has_completed) = (Arc::clone(&has_stalled), AtomicBool::new(false));
    let port = minio.behind(move |head| {
        let is_fatal = head.contains("checkpoint-000003/weights") && head.contains("partNumber=2");
        let completes = head.starts_with("POST") && head.contains("uploadId");
        match requests.fetch_add(1, SeqCst) % 7 {
            _ if is_fatal && !stalled.swap(true, SeqCst) => Fault::Stalls,
            _ if completes && !has_completed.swap(true, SeqCst) => Fault::CutsAnswer(0),
            0 => Fault::Busy,
            3 => Fault::CutsAnswer(0),
            5 if head.starts_with("GET") => Fault::CutsAnswer(700),
            _ => Fault::None,
        }
    });
    let flaky = reaching(&folder, "http", port);
    let mut running = flaky.start("train", "run.toml", &run);
    wait_until("the stall", || has_stalled.load(SeqCst) || running.has_ended());
    let killed = running.signal("KILL");
    assert_eq!(killed.code, None, "{killed:?}");

    let outcome = flaky.train(&run);
    assert_says(&outcome.stderr, &["checkpoints/checkpoint-000002 at"]);
    let report = outcome.report();
    assert_eq!(
        [&report["train"], &report["dump_lines"]],
        [&expected["train"], &expected["dump_lines"]]
    );
    let local = |name: &str| std::fs::read(folder.path("out").join(name)).unwrap();
    let weights = "model/weights.safetensors";
    assert!(minio.get(&format!("{RUN}/{weights}")) == local(weights));
    assert!(minio.joined(&format!("{RUN}/dump/part-")) == local("dump/part-000-00000"));
    let manifests = minio.list(&format!("{RUN}/checkpoints/")).into_iter();
    let kept = Vec::from_iter(manifests.filter_map(|key| {
        Some(key.strip_suffix("/manifest.json")?.rsplit('/').next()?.to_owned())
    }));
    assert_eq!(kept, folder.list("out/checkpoints"));
    for key in minio.list(RUN).iter().filter(|key| !key.ends_with(".safetensors")) {
        assert!(!String::from_utf8_lossy(&minio.get(key)).contains(SECRET), "{key}");
    }
    let predict = |model: &str| {
        flaky.spawn(&["predict", model, "s3://bucket/in/data.txt", "--set", STEADY[8]]).finish()
    };
    assert_eq!(
        predict(&format!("s3://bucket/{RUN}/model")).printed(),
        predict("out/model").printed()
    );
    assert_eq!(folder.list("tmp"), [""; 0]);
}

#[test]
#[ignore = "needs MinIO"]
fn data_is_listed_in_pages_and_read_in_ranges() {
    let folder = Folder::with_rows(0);
    let minio = Minio::start(&folder);
    let folder = reaching(&folder, "http", minio.port);
    (0..1005).for_each(|row| minio.put(&format!("small/{row:04}"), line(row)));
    minio.put("small/empty", "");
    minio.put("smaller", "no data");
    assert_eq!(folder.train(&["dataset.files=s3://bucket/small"]).report()["rows_used"], 1005);
    assert_eq!(folder.train(&["dataset.files=s3://bucket/small/00*"]).report()["rows_used"], 100);
    folder.train(&["dataset.files=s3://bucket/gone"]).fails(2, &["no file matches"]);
    folder.train(&["dataset.files=s3://other/x"]).fails(1, &["NoSuchBucket"]);
    let stranger = folder.with_env(&[("AWS_SECRET_ACCESS_KEY", "another")]);
    stranger.train(&["trainer.output=s3://bucket/x"]).fails(1, &["SignatureDoesNotMatch"]);

    minio.put("large", lines(0..150_000));
    let large = [
        "dataset.files=s3://bucket/large",
        "dataset.batch_size=1024",
        "dump.path=s3://bucket/dump",
    ];
    let wide = r#"dump.fields=["pred", "hidden", "vec"]"#;
    assert_eq!(folder.train(&[&large[..], &[wide]].concat()).report()["dump_lines"], 150_000);
    let dumped = minio.get("dump/part-000-00000");
    assert!(dumped.len() > 8 << 20);
    folder.write("dump/part-000-00000", dumped);
    assert!(folder.dumped_ins_ids() == ins_ids(0..150_000));
}

#[test]
#[ignore = "needs MinIO and MPI"]
fn ranks_follow_periods_there_while_a_server_takes_their_versions() {
    let local = Folder::with_periods(&[Good, Good, Broken, Good]);
    let folder = with_own_temp(Folder::with_periods(&[]));
    let minio = Minio::start(&folder);
    let folder = reaching(&folder, "http", minio.port);
    let server = Server::start(&folder, &["s3://bucket/out/published"]);
    let follow = |folder: &Folder, more: &[&str]| {
        let common = ["follow.idle_seconds=0", "follow.keep_dumps=2"];
        let words = [vec![OXTEAM.to_owned()], follow_arguments(&[&common, more].concat())];
        OPEN_MPI.start(folder, 2, &words.concat()).finish().periods()
    };
    for (periods, expected) in [(0..2, "000 001"), (2..4, "-002 003")] {
        for name in periods.map(name_of) {
            minio.put(
                &format!("logs/{name}/rows.csv"),
                local.read(&format!("logs/{name}/rows.csv")),
            );
            minio.put(&format!("logs/{name}/_SUCCESS"), "");
        }
        let there = ["dataset.files=s3://bucket/logs", "trainer.output=s3://bucket/out"];
        assert_eq!(follow(&folder, &there), expected);
    }
    assert_eq!(follow(&local, &[]), "000 001 -002 003");
    assert_eq!(local.list("out/dump"), ["001", "003"]);
    assert!(minio.list("out/dump/000").is_empty() && minio.list("out/dump/001").len() == 4);
    let scores = local.published_scores();
    wait_until("the last version", || {
        let reply = server.client.post("/predict", probe_request());
        reply.code == 200 && reply.scores() == scores
    });
    drop(minio);
    wait_until("a failed look", || server.running.log().contains("trying again"));
    assert_eq!(server.client.post("/predict", probe_request()).scores(), scores);
    server.stop();
}

#[test]
#[ignore = "needs MinIO and openssl"]
fn tls_works_with_a_certificate_that_is_trusted_and_with_no_other() {
    let folder = Folder::with_rows(100);
    drop(Minio::start(&folder));
    let certify = "mkdir -p certs && openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
        -keyout certs/private.key -out certs/public.crt";
    folder.shell(certify).printed();
    let minio = Minio::launch(&folder);
    let (folder, output) =
        (reaching(&folder, "https", minio.port), "trainer.output=s3://bucket/run");
    folder.train(&[output]).fails(1, &["certificate", "AWS_CA_BUNDLE"]);
    let trusting = folder.with_env(&[("AWS_CA_BUNDLE", "certs/public.crt")]);
    assert_eq!(trusting.train(&[output]).report()["rows_used"], 100);
    trusting.spawn(&["inspect", "s3://bucket/run/model", "--verify"]).finish().printed();
}
