package spec

// Controller is an object that controls pods. Its JSON is a stored format.
type Controller struct {
	APIVersion string `json:"apiVersion"`
	// Name is its Kind/name.
	Name string `json:"name"`
	UID  string `json:"uid"`
}

// Lifetime says that a VM's state lives as long as a controller. With the zero value, it lives until it is given up.
// Its JSON is a stored format.
type Lifetime struct {
	Controller
	// EndReason, unless empty, has the controller count as ended while one of its conditions has that reason.
	EndReason string `json:"endReason,omitempty"`
	// Cluster is the ID of the one that has the controller. A pod's spec leaves it empty.
	Cluster string `json:"cluster,omitempty"`
}

// Limited is false for the zero value.
func (l Lifetime) Limited() bool { return l.UID != "" }
