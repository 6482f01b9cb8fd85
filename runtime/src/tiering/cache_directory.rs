//! The on-disk cache that keeps compiled code between processes.
//!
//! An entry is machine code, so only an entry that the current user has written is trusted. All entries are
//! in a directory that only the user can write to. Each consists of its key, a MAC and its contents, and is
//! installed by a rename, so any number of processes may share the directory without a lock.
//!
//! A WASI program runs as the same user, and a host may give it a directory that contains the cache, in this
//! process or another. The MAC stops it from forging an entry. The MAC's secret is stored as the target of a
//! symbolic link, in the form of an absolute path: WASI can neither read nor create such a link.

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt};
use cap_std::fs::{
    Dir, DirBuilder, DirBuilderExt, DirEntry, Metadata, MetadataExt, OpenOptions, OpenOptionsExt,
};
use sha2::{Digest, Sha256};
use std::cmp::Reverse;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::SystemTime;

/// A hash of a module's binary and of everything else that its compiled code depends on.
pub(crate) type CacheKey = [u8; 32];

type MacSecret = [u8; blake3::KEY_LEN];

const SECRET_LINK: &str = "secret";
/// The start of the link's target. It is specific, so that a WASI program cannot substitute an unrelated
/// link, whose target it knows, for `SECRET_LINK`.
const SECRET_PREFIX: &str = "/stillpoint-cache-secret/";
const TEMPORARY_FILE_SUFFIX: &str = ".draft";
/// The mode bits that let the group or other users write.
const GROUP_OR_OTHER_WRITE_MODE: u32 = 0o022;

pub(crate) struct CacheDirectory {
    cache_directory: Dir,
    secret: MacSecret,
    /// The maximum total size of the entries.
    max_bytes: u64,
    /// A hasher that has already consumed the build ID, the processor's features and the compiler's options.
    key_hasher: Sha256,
}

fn get_user_id() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Returns whether the current user owns the file and no other user can write to it.
fn is_private(metadata: &Metadata) -> bool {
    metadata.uid() == get_user_id() && metadata.mode() & GROUP_OR_OTHER_WRITE_MODE == 0
}

fn read_secret(directory: &Dir) -> Option<MacSecret> {
    let target = directory.read_link_contents(SECRET_LINK).ok()?;
    let encoded_secret = target.to_str()?.strip_prefix(SECRET_PREFIX)?;
    hex::FromHex::from_hex(encoded_secret).ok()
}

/// Returns the directory's secret, after creating it if it is missing or malformed.
fn load_secret(directory: &Dir) -> io::Result<MacSecret> {
    if let Some(secret) = read_secret(directory) {
        return Ok(secret);
    }
    let mut secret = MacSecret::default();
    getrandom::fill(&mut secret).map_err(io::Error::other)?;
    let target = format!("{SECRET_PREFIX}{}", hex::encode(secret));
    if let Err(error) = directory.symlink_contents(&target, SECRET_LINK) {
        if error.kind() != io::ErrorKind::AlreadyExists {
            return Err(error);
        }
        if let Some(existing_secret) = read_secret(directory) {
            // Another process created the link first.
            return Ok(existing_secret);
        }
        directory.remove_file(SECRET_LINK)?;
        directory.symlink_contents(&target, SECRET_LINK)?;
    }
    Ok(secret)
}

/// Returns whether `name` is that of an entry or a temporary file. No other file is ever evicted.
fn is_evictable(name: &str) -> bool {
    name.ends_with(TEMPORARY_FILE_SUFFIX) || <CacheKey as hex::FromHex>::from_hex(name).is_ok()
}

/// A file that counts toward the cache's size.
struct EvictableFile {
    entry: DirEntry,
    modified_time: cap_std::time::SystemTime,
    size_bytes: u64,
}

impl EvictableFile {
    fn from_entry(entry: DirEntry) -> Option<Self> {
        if !entry.file_name().to_str().is_some_and(is_evictable) {
            return None;
        }
        let metadata = entry.metadata().ok()?;
        Some(Self { entry, modified_time: metadata.modified().ok()?, size_bytes: metadata.len() })
    }
}

impl CacheDirectory {
    /// Opens the current user's subdirectory of `path`, for a compiler whose target and options `fingerprint`
    /// identifies. Creates both directories if they do not exist.
    pub fn open(path: &Path, max_bytes: u64, fingerprint: &str) -> io::Result<Self> {
        let build_id = buildid::build_id()
            .ok_or_else(|| io::Error::other("the program was linked without `--build-id`"))?;
        std::fs::create_dir_all(path)?;
        let parent_directory = Dir::open_ambient_dir(path, cap_std::ambient_authority())?;
        let name = format!("stillpoint-{}", get_user_id());
        if let Err(error) = parent_directory.create_dir_with(&name, DirBuilder::new().mode(0o700))
            && error.kind() != io::ErrorKind::AlreadyExists
        {
            return Err(error);
        }
        let cache_directory = parent_directory.open_dir_nofollow(&name)?;
        if !is_private(&cache_directory.dir_metadata()?) {
            return Err(io::Error::other(format!("another user can write to its subdirectory `{name}`")));
        }
        let secret = load_secret(&cache_directory)?;
        let compiler_digest = Sha256::digest([build_id, fingerprint.as_bytes()].concat());
        Ok(Self { cache_directory, secret, max_bytes, key_hasher: Sha256::new_with_prefix(compiler_digest) })
    }

    pub fn compute_key(&self, module_binary: &[u8]) -> CacheKey {
        self.key_hasher.clone().chain_update(module_binary).finalize().into()
    }

    fn compute_mac(&self, key: &CacheKey, contents: &[u8]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.secret).update(key).update(contents).finalize()
    }

    /// Returns the contents of the entry for `key`, if it is intact and no other user could have written it.
    pub fn read_entry(&self, key: &CacheKey) -> Option<Vec<u8>> {
        let mut options = OpenOptions::new();
        options.read(true).follow(FollowSymlinks::No);
        let mut file = self.cache_directory.open_with(hex::encode(key), &options).ok()?;
        let metadata = file.metadata().ok()?;
        if !metadata.is_file() || !is_private(&metadata) || metadata.len() > self.max_bytes {
            return None;
        }
        let mut stored_key = CacheKey::default();
        let mut stored_mac = [0; blake3::OUT_LEN];
        let mut contents = Vec::with_capacity(metadata.len() as usize);
        file.read_exact(&mut stored_key).ok()?;
        file.read_exact(&mut stored_mac).ok()?;
        file.read_to_end(&mut contents).ok()?;
        // Eviction goes by modification time, so updating it makes the policy least-recently-used.
        _ = file.into_std().set_modified(SystemTime::now());
        let is_authentic = stored_key == *key && self.compute_mac(key, &contents) == stored_mac;
        is_authentic.then_some(contents)
    }

    /// Replaces the entry for `key`, unless it alone would exceed `max_bytes`. Then evicts old entries.
    pub fn write_entry(&self, key: &CacheKey, contents: &[u8]) -> io::Result<()> {
        let mac = self.compute_mac(key, contents);
        let sections = [key, mac.as_bytes(), contents];
        let entry_bytes: u64 = sections.iter().map(|section| section.len() as u64).sum();
        if entry_bytes <= self.max_bytes {
            self.write_file_atomically(&hex::encode(key), &sections)?;
        }
        self.evict_oldest_entries()
    }

    /// Writes `sections` to a temporary file, and renames that to `name`.
    fn write_file_atomically(&self, name: &str, sections: &[&[u8]]) -> io::Result<()> {
        let directory = &self.cache_directory;
        let random_id = getrandom::u64().map_err(io::Error::other)?;
        let temporary_name = format!("{random_id:x}{TEMPORARY_FILE_SUFFIX}");
        let mut file = directory
            .open_with(&temporary_name, OpenOptions::new().write(true).create_new(true).mode(0o600))?;
        let write_result = sections.iter().try_for_each(|section| file.write_all(section));
        let result = write_result.and_then(|()| directory.rename(&temporary_name, directory, name));
        if result.is_err() {
            _ = directory.remove_file(&temporary_name);
        }
        result
    }

    /// Removes the oldest files until the rest fit in `max_bytes`. Another process may be doing the same.
    fn evict_oldest_entries(&self) -> io::Result<()> {
        let entries = self.cache_directory.entries()?.flatten();
        let mut files: Vec<_> = entries.filter_map(EvictableFile::from_entry).collect();
        files.sort_by_key(|file| Reverse(file.modified_time));
        let mut total_bytes = 0;
        for file in files {
            total_bytes += file.size_bytes;
            if total_bytes > self.max_bytes {
                _ = file.entry.remove_file();
            }
        }
        Ok(())
    }
}
