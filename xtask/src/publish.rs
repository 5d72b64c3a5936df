//! The options that several verbs share: keys, destinations and shared caches.

use std::path::Path;

use dunnage_inspect::Target;
use dunnage_oci::place::Local;
use dunnage_oci::{Evidence, ImageName, Manifest, Opened, Reference, Sink, Source};
use dunnage_release::signing::{self, SigningKey, VerifyingKey};
use dunnage_steps::BuildContext;
use dunnage_store::{Digest, Result, bad_input};

use crate::context::{Context, reference};

/// What `--key` gave: nothing, a public key, or a private key with its public half.
#[derive(Default)]
pub struct Keys {
    signing: Option<SigningKey>,
    verifying: Option<VerifyingKey>,
}

impl Keys {
    /// For a verb that signs.
    pub fn private(file: Option<&Path>) -> Result<Self> {
        let signing = file.map(SigningKey::load).transpose()?;
        Ok(Self {
            verifying: signing.as_ref().map(SigningKey::verifying_key),
            signing,
        })
    }

    /// For a verb that checks signatures, and also signs if it can.
    pub fn either(file: Option<&Path>) -> Result<Self> {
        let (verifying, signing) = file
            .map(VerifyingKey::load_with_private)
            .transpose()?
            .unzip();
        Ok(Self {
            signing: signing.flatten(),
            verifying,
        })
    }

    /// Passes everything if there is no key.
    pub fn trust(&self) -> impl Fn(&dyn Source, Digest) -> Result<()> {
        |source, digest| {
            self.verifying
                .as_ref()
                .map_or(Ok(()), |key| signing::verify(source, digest, key))
        }
    }

    /// Signs a manifest in the store, unless this key already has, and returns its signatures there.
    pub fn sign(&self, local: &Local, subject: &Manifest) -> Result<Vec<Evidence>> {
        let Some(key) = &self.signing else {
            return Ok(Vec::new());
        };
        if self.trust()(local, subject.digest()).is_err() {
            local.put_manifest(&signing::sign(local.store(), key, subject)?.manifest, None)?;
        }
        Evidence::find(local, subject.digest(), signing::BUNDLE)
    }

    /// Signs an image in the store, and the evidence that this run made. A gate is signed only by `gate`.
    pub fn sign_with_evidence(&self, local: &Local, opened: &Opened, made: &[&str]) -> Result<()> {
        self.sign(local, opened.image.manifest())?;
        for artifact_type in made.iter().filter(|_| self.signing.is_some()) {
            opened
                .evidence(artifact_type)?
                .iter()
                .try_for_each(|evidence| self.sign(local, &evidence.manifest).map(drop))?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Destinations {
    /// Also write the image there. May hold {name}, {tag}, {version} and {arch}; with no tag it takes the image's
    #[arg(long, value_name = "REF")]
    to: Vec<String>,
}

/// What fills the placeholders of `--to` and `--out`.
pub struct Naming<'a> {
    pub name: &'a ImageName,
    pub version: &'a str,
    pub targets: &'a [Target],
}

impl Naming<'_> {
    pub fn expand(&self, text: &str) -> String {
        let name = self.name.repository().unwrap_or_default();
        let tag = self.name.tag();
        dunnage_assemble::image::expand(
            &text
                .replace("{name}", name)
                .replace("{tag}", tag.unwrap_or("latest")),
            self.version,
            self.targets,
        )
    }
}

impl Destinations {
    /// Called before the work, so that a misspelt destination costs no build.
    pub fn resolve(&self, context: &Context, naming: &Naming) -> Result<Vec<Reference>> {
        let resolved = self
            .to
            .iter()
            .map(|to| naming.expand(to).parse())
            .collect::<Result<Vec<_>>>()?;
        for to in &resolved {
            if let Reference::Layout(folder, _) = to {
                context.store()?.make_spares_for(folder);
            }
        }
        Ok(resolved)
    }
}

/// Tags an image that has passed its checks, then sends it, and returns every name that it now has.
pub fn publish(
    context: &Context,
    opened: &Opened,
    name: &ImageName,
    destinations: &[Reference],
) -> Result<Vec<String>> {
    let places = context.places()?;
    places
        .local()
        .put_manifest(opened.image.manifest(), Some(&name.tagged()?))?;
    let sent = destinations.iter().map(|to| {
        let to = to.named_after(&Reference::Local(name.clone()))?;
        places.send(opened, &to).map(|()| to.to_string())
    });
    [Ok(name.to_string())].into_iter().chain(sent).collect()
}

#[derive(clap::Args)]
pub struct SharedCaches {
    /// Take step results and layers from this repository or OCI layout, if it has them
    #[arg(long, value_name = "REF", value_parser = reference)]
    cache_from: Vec<Reference>,
    /// Keep step results and layers in this repository or OCI layout
    #[arg(long, value_name = "REF", value_parser = reference)]
    cache_to: Vec<Reference>,
}

impl SharedCaches {
    pub fn written_on_disk(&self) -> impl Iterator<Item = &Path> {
        self.cache_to.iter().filter_map(Reference::on_disk)
    }

    pub fn with_site<T>(
        &self,
        context: &Context,
        work: impl FnOnce(BuildContext) -> Result<T>,
    ) -> Result<T> {
        let places = context.places()?;
        if let Some(local) = self
            .cache_from
            .iter()
            .chain(&self.cache_to)
            .find(|cache| matches!(cache, Reference::Local(_)))
        {
            return Err(bad_input!("`{local}` is no shared cache")
                .hint(format!("write docker://{local} or oci:DIR")));
        }
        let is_unwritten = |from: &&Reference| matches!(from, Reference::Layout(folder, _) if !folder.join("index.json").exists());
        let sources = self
            .cache_from
            .iter()
            .filter(|from| !is_unwritten(from))
            .map(|from| places.source(from))
            .collect::<Result<Vec<_>>>()?;
        let sinks = self
            .cache_to
            .iter()
            .map(|to| places.sink(to))
            .collect::<Result<Vec<_>>>()?;
        let cache_from: Vec<&dyn Source> = sources.iter().map(|source| &**source).collect();
        let cache_to: Vec<&dyn Sink> = sinks.iter().map(|sink| &**sink as &dyn Sink).collect();
        work(BuildContext {
            cache_from: &cache_from,
            cache_to: &cache_to,
            ..context.site()?
        })
    }
}
