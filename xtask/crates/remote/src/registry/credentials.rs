//! What `docker login` and `podman login` left behind.

use std::path::{Path, PathBuf};

use docker_credential::CredentialRetrievalError as Failure;
pub(super) use docker_credential::DockerCredential as Credential;
use dunnage_store::{Context, Result, bad_input, disk, failed, text};
use serde_json::Value;

use super::name::{Name, is_default_registry};

/// The first credential for a repository, and the file that led to it. A file or helper that fails
/// is an error only if no later one has a credential.
pub(super) fn find(files: &[PathBuf], name: &Name) -> Result<Option<(Credential, PathBuf)>> {
    let mut first_error = None;
    for file in files {
        match find_in(file, name) {
            Ok(Some(credential)) => return Ok(Some((credential, file.clone()))),
            Ok(None) => {}
            Err(error) => {
                first_error.get_or_insert(error.within(file.display()));
            }
        }
    }
    first_error.map_or(Ok(None), Err)
}

fn find_in(file: &Path, name: &Name) -> Result<Option<Credential>> {
    let bytes = disk::read_if_present(file)?.unwrap_or_default();
    let json = text::decode(&bytes);
    if json.trim().is_empty() {
        return Ok(None);
    }
    let mut config: Value = serde_json::from_str(&json).or_bad_input("not JSON")?;
    drop_empty_strings(&mut config);

    let key = key_for(&config, name);
    match docker_credential::get_credential_from_reader(config.to_string().as_bytes(), &key) {
        Ok(credential) => Ok(Some(credential)),
        Err(Failure::NoCredentialConfigured) => Ok(None),
        // The protocol of credential helpers has no way to say this but these words.
        Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            Ok(None)
        }
        // What a helper prints may be a secret.
        Err(Failure::HelperFailure { helper, .. }) => Err(failed!("`{helper} get` failed")),
        Err(Failure::HelperCommunicationError) => Err(failed!("cannot run its credential helper")),
        Err(other) => Err(bad_input!("{other}")),
    }
}

/// Podman can keep a login for a part of a registry, and Docker keeps the default registry's under
/// a URL.
fn key_for(config: &Value, name: &Name) -> String {
    let whole = name.to_string();
    let mut parts = Path::new(&whole).ancestors().filter_map(Path::to_str);
    match parts.find(|part| part.contains('/') && config["auths"].get(part).is_some()) {
        Some(part) => part.into(),
        None if is_default_registry(&name.host) => format!("https://{}/v1/", name.host),
        None => name.host.clone(),
    }
}

/// To Docker, an empty string is no value.
fn drop_empty_strings(value: &mut Value) {
    if let Some(object) = value.as_object_mut() {
        object.retain(|_, value| value != "");
        for value in object.values_mut() {
            drop_empty_strings(value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user_for(name: &str, files: &[&str]) -> Result<Option<String>> {
        let folder = tempfile::tempdir().unwrap();
        let mut paths = vec![folder.path().join("absent")];
        for text in files {
            let path = folder.path().join(paths.len().to_string());
            std::fs::write(&path, text).unwrap();
            paths.push(path);
        }

        let found = find(&paths, &Name::of(&name.parse().unwrap())?)?;
        Ok(found.map(|(credential, _)| match credential {
            Credential::UsernamePassword(user, _) | Credential::IdentityToken(user) => user,
        }))
    }

    #[test]
    fn the_most_specific_login_wins() {
        let file = "\u{feff}{\"credsStore\": \"\", \"auths\": {\r\n\
            \"https://example.com/v2/\": {\"auth\": \"aG9zdDpw\", \"identitytoken\": \"\"},\r\n\
            \"example.com/team\": {\"username\": \"team\", \"password\": \"p\"}}}";
        assert_eq!(
            user_for("example.com/team/a", &["", file])
                .unwrap()
                .unwrap(),
            "team"
        );
        assert_eq!(
            user_for("example.com/teams/a", &["{", file])
                .unwrap()
                .unwrap(),
            "host"
        );
        assert_eq!(user_for("example.com:5000/team/a", &[file]).unwrap(), None);
    }

    #[test]
    fn the_default_registry_is_found_under_its_url() {
        let host = Name::of(&"debian".parse().unwrap()).unwrap().host;
        let file = format!(r#"{{"auths": {{"https://{host}/v1/": {{"auth": "aG9zdDpw"}}}}}}"#);
        assert_eq!(user_for("debian", &[&file]).unwrap().unwrap(), "host");
    }

    #[test]
    fn a_broken_file_is_named_and_not_quoted() {
        let error = user_for(
            "example.com/a",
            &[r#"{"auths": {"example.com": {"auth": "hunter2!"}}}"#],
        )
        .unwrap_err();
        assert!(
            error.message.ends_with("/1: Unable to decode credential"),
            "{error}"
        );
    }
}
