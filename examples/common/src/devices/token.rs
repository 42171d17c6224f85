//! The secret that a server asks of its clients.
//!
//! Each port has a file of its own, so whatever else listens on this machine, such as a tunnel to another, never
//! gets a token that opens the server. The file outlives the server, so its copies stay good after a restart.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Names the file in place of the port's own, for a server or a client.
pub const VARIABLE: &str = "BURN_TILE_TOKEN_FILE";

pub struct Token {
    pub path: PathBuf,
    pub secret: String,
}

impl Token {
    /// Makes the file if there is none.
    pub fn for_server(port: u16) -> Result<Self> {
        let path =
            named().or_else(|| of_port(port)).with_context(|| format!("there is no home folder; set {VARIABLE}"))?;
        if !path.exists() {
            create(&path).with_context(|| format!("cannot write a token to {}", path.display()))?;
        }
        Self::read(path)
    }

    /// Unless the variable names a file, only a server on this machine gets one.
    pub fn for_client(url: &str) -> Result<Option<Self>> {
        named().or_else(|| local_port(url).and_then(of_port).filter(|path| path.exists())).map(Self::read).transpose()
    }

    fn read(path: PathBuf) -> Result<Self> {
        let secret = read_private(&path).with_context(|| format!("cannot use the token in {}", path.display()))?;
        Ok(Self { path, secret })
    }
}

fn named() -> Option<PathBuf> {
    std::env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

fn of_port(port: u16) -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("burn-tile").join(format!("server-{port}.token")))
}

/// No name but `localhost` counts, since what another resolves to can change before Burn dials it.
fn local_port(url: &str) -> Option<u16> {
    let authority = url.strip_prefix("ws://")?.trim_end_matches('/');
    match authority.parse::<SocketAddr>() {
        Ok(address) => (address.ip().is_loopback() || address.ip().is_unspecified()).then_some(address.port()),
        Err(_) => authority.strip_prefix("localhost:")?.parse().ok(),
    }
}

/// The file is whole when it gets its name, and `tempfile` makes it for its owner alone.
fn create(path: &Path) -> Result<()> {
    let folder = path.parent().context("it names no file")?;
    fs::create_dir_all(folder)?;
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(anyhow::Error::msg)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}", blake3::Hash::from_bytes(random).to_hex())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        // Of two servers that start at once, the later takes the other's token.
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error.into()),
        _ => Ok(()),
    }
}

fn read_private(path: &Path) -> Result<String> {
    let file = File::open(path)?;
    #[cfg(unix)]
    {
        let mode = std::os::unix::fs::PermissionsExt::mode(&file.metadata()?.permissions()) & 0o777;
        ensure!(
            mode & 0o077 == 0,
            "other users have access to it (mode {mode:o}). Run `chmod 600` on it, or if they may have read it, \
             delete the server's file for a new token"
        );
    }
    let secret = std::io::read_to_string(file)?.trim().to_owned();
    ensure!(!secret.is_empty(), "it is empty");
    Ok(secret)
}
