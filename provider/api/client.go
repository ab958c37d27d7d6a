package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/gentype"
	"k8s.io/client-go/rest"
)

// Version is the group and the version of both kinds.
var Version = schema.GroupVersion{Group: "torpor.vm", Version: "v1"}

// Client reads and writes Torpor's objects.
type Client struct {
	rest       rest.Interface
	parameters runtime.ParameterCodec
}

// NewClient makes no request.
func NewClient(config *rest.Config) (*Client, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(Version, &VMCheckpoint{}, &VMCheckpointList{}, &SavedVM{}, &SavedVMList{})
	metav1.AddToGroupVersion(scheme, Version)
	config = rest.CopyConfig(config)
	config.GroupVersion, config.APIPath = &Version, "/apis"
	config.ContentType, config.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	return &Client{client, runtime.NewParameterCodec(scheme)}, err
}

// Checkpoints returns the client for one namespace, or for all if that is empty.
func (c *Client) Checkpoints(namespace string) *gentype.ClientWithList[*VMCheckpoint, *VMCheckpointList] {
	return gentype.NewClientWithList("vmcheckpoints", c.rest, c.parameters, namespace,
		func() *VMCheckpoint { return &VMCheckpoint{} }, func() *VMCheckpointList { return &VMCheckpointList{} })
}

// SavedVMs returns the client for one namespace, or for all if that is empty.
func (c *Client) SavedVMs(namespace string) *gentype.ClientWithList[*SavedVM, *SavedVMList] {
	return gentype.NewClientWithList("savedvms", c.rest, c.parameters, namespace,
		func() *SavedVM { return &SavedVM{} }, func() *SavedVMList { return &SavedVMList{} })
}
