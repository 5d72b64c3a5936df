package main

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"
)

// A model is an entry with its layers read. Each request reads its own.
type model struct {
	name     string
	digest   string
	size     int64
	modified time.Time
	weights  weightsFile

	// Only a model in a store has these.
	template   string
	system     string
	license    string
	parameters []byte // JSON
	examples   []message
	hasAdapter bool
	config     struct {
		Family   string `json:"model_family"`
		Renderer string `json:"renderer"`
	}
}

// A weightsFile is a GGUF file. Its version changes when a plain file is replaced. A blob of a store
// has none, since it is named by its content.
type weightsFile struct{ path, version string }

// knownMetadata maps a weightsFile to its metadata. Reading past a vocabulary takes tens of
// milliseconds, which is too long to spend on each request.
var knownMetadata sync.Map

// metadata is shared between requests, so it must not be changed.
func (m *model) metadata() (object, error) {
	if known, isKnown := knownMetadata.Load(m.weights); isKnown {
		return known.(object), nil
	}
	header, err := readHeader(m.weights.path, false)
	if err != nil {
		return nil, err
	}
	knownMetadata.Store(m.weights, header.metadata)
	return header.metadata, nil
}

func (e entry) read() (*model, error) {
	info, err := os.Stat(e.path)
	if err != nil {
		return nil, err
	}
	m := &model{name: e.name, modified: info.ModTime()}

	if e.store == "" {
		m.size = info.Size()
		// Hashing gigabytes for a listing is too slow, so the digest does not cover the content.
		m.digest = hexDigest(fmt.Appendln(nil, m.name, m.size, m.modified.UnixNano()))
		m.weights = weightsFile{path: e.path, version: m.digest}
		return m, nil
	}
	if err := m.readManifest(e); err != nil {
		return nil, fmt.Errorf("model %q is damaged: %w; create or pull it again", e.name, err)
	}
	return m, nil
}

func hexDigest(content []byte) string {
	return fmt.Sprintf("%x", sha256.Sum256(content))
}

type descriptor struct {
	MediaType string
	Digest    string
	Size      int64
}

const layerTypePrefix = "application/vnd.ollama.image."

var blobDigest = regexp.MustCompile(`^sha256[:-]([0-9a-f]{64})$`)

func (m *model) readManifest(e entry) error {
	raw, err := os.ReadFile(e.path)
	if err != nil {
		return err
	}
	var manifest struct {
		Config descriptor
		Layers []descriptor
	}
	if err := json.Unmarshal(raw, &manifest); err != nil {
		return fmt.Errorf("%s: %w", e.path, err)
	}

	m.digest = hexDigest(raw)
	layers := manifest.Layers
	if manifest.Config.Digest != "" {
		manifest.Config.MediaType = "config"
		layers = append(layers, manifest.Config)
	}
	for _, layer := range layers {
		path, err := blobPath(e.store, layer.Digest)
		if err != nil {
			return err
		}
		kind := strings.TrimPrefix(layer.MediaType, layerTypePrefix)
		if err := m.readLayer(kind, path); err != nil {
			return err
		}
		m.size += layer.Size
	}
	if m.weights.path == "" {
		return errors.New("it has no GGUF layer")
	}
	return nil
}

func blobPath(store, digest string) (string, error) {
	match := blobDigest.FindStringSubmatch(digest)
	if match == nil {
		return "", fmt.Errorf("%q is not a sha256 digest", digest)
	}
	return filepath.Join(store, "blobs", "sha256-"+match[1]), nil
}

func (m *model) readLayer(kind, path string) error {
	switch kind {
	case "model":
		m.weights.path = path
	case "adapter":
		m.hasAdapter = true
	case "template", "prompt", "system", "license", "params", "messages", "config":
		return m.readTextLayer(kind, path)
	}
	return nil
}

func (m *model) readTextLayer(kind, path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	switch kind {
	case "template", "prompt":
		m.template = string(content)
	case "system":
		m.system = string(content)
	case "license":
		m.license += string(content)
	case "params":
		m.parameters = content
	case "messages":
		return json.Unmarshal(content, &m.examples)
	case "config":
		return json.Unmarshal(content, &m.config)
	}
	return nil
}
