//! `--trace`: the library's spans as a file that Perfetto opens.

use std::io::{self, Seek};
use std::path::Path;

use serde_json::{Value, json};
use tracing_chrome::ChromeLayerBuilder;
use tracing_subscriber::layer::SubscriberExt;

use qcc_formats::files::{check_writable, write_atomically_with};
use qcc_ir::diagnostic::{Error, Result};

/// The track that holds a profile's steps, apart from any real thread's.
const STEPS_TRACK: u64 = 1 << 20;

pub fn record<T>(path: &Path, command: impl FnOnce() -> Result<T>) -> Result<T> {
    check_writable(path)?;
    let mut raw = tempfile::tempfile()?;
    let (layer, guard) =
        ChromeLayerBuilder::new().writer(raw.try_clone()?).include_args(true).include_locations(false).build();
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))
        .map_err(|_| Error::options("`--trace` cannot be used: this program already has a `tracing` subscriber"))?;
    let result = tracing::info_span!("qcc").in_scope(command)?;
    drop(guard);
    raw.rewind()?;
    let mut events: Vec<Value> = serde_json::from_reader(io::BufReader::new(raw)).map_err(io::Error::from)?;
    polish(&mut events);
    write_atomically_with(path, |out| Ok(serde_json::to_writer(out, &events).map_err(io::Error::from)?))?;
    Ok(result)
}

/// Titles each span by what it worked on, and lays the steps of a profile end to end.
fn polish(events: &mut Vec<Value>) {
    let mut steps_end = 0f64;
    for event in events.iter_mut().filter(|event| event["ph"] != "M") {
        let Some(name) = event["args"]["name"].as_str().map(str::to_owned) else { continue };
        match event["args"]["step_ms"].as_str().and_then(|ms| ms.parse::<f64>().ok()) {
            Some(ms) => {
                let start = steps_end.max(event["ts"].as_f64().unwrap_or(0.0));
                steps_end = start + ms * 1e3;
                let args = event["args"].take();
                *event = json!({"ph": "X", "pid": 1, "tid": STEPS_TRACK, "ts": start, "dur": ms * 1e3, "name": name, "args": args});
            }
            None => {
                event["name"] = format!("{} {}", event["name"].as_str().unwrap_or(""), name.trim_matches('"')).into()
            }
        }
    }
    if steps_end > 0.0 {
        events.push(json!({"ph": "M", "pid": 1, "tid": STEPS_TRACK, "name": "thread_name", "args": {"name": "nodes, best times"}}));
    }
}
